"""The bytes of checkpoints, and of what they need in order to run again.

local, manifest    checkpoints on this host's disk, and the manifest in each
sealing            making a save's files into a checkpoint
ready, mapped      the flat copies that runtimes read, and those that running guests map
chunks/            files as deduplicated chunks, here and in the archive
artifacts          the images and programs that checkpoints run on
segments/          background saves of a sandbox's files
archive/           the archive tier, and the export format
"""
