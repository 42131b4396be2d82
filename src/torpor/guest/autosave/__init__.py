"""The guest's half of background saves: it sends the writable layer's changes as a consistent snapshot.

`changes` tracks which paths have changed, and `mapped` finds the files that can change with no event.
`copier` turns paths into the frames of `wire`. `save` repeats that until the host's copy is consistent.
"""
