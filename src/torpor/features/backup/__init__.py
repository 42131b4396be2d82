"""`torpor backup` and `torpor restore`, for a single host.

A backup is one manifest in a chunk store of the archive's format, which `target` opens. `writing` runs in the
command's own process, with its credentials; it asks the daemon only for what is in `preparing`. It takes a
`snapshot` of the home, and `volume_reader` reads the volumes into a `volume_index`. `restoring` and
`volume_writer` undo that. `feature` clears what a killed backup left.
"""
