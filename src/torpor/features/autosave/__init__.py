"""The daemon's half of background saves.

`feature` keeps a `saver` for each running guest, which decides when to save. `transfer` runs one save.
"""
