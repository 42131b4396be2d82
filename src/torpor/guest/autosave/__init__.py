"""The agent's half of background saves: it sends what has changed in the writable layer, as of one moment.

`changes` tracks which paths have changed, and `mapped` finds the files that can change without a trace.
`copier` turns paths into the frames of `wire`. `save` repeats that until the host's copy is of one moment.
"""
