"""A sandbox's files as a chain of immutable segments, each of which holds what changed since the one before.

`tree` replays the segments' records into the files of one moment, `chain` reads a folder of segments and
turns it into a layer, and `writer` adds a segment. docs/autosave.md gives the format. Everything here blocks.
"""
