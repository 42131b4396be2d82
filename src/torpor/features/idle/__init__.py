"""Sleep that needs no caller.

`feature` puts idle sandboxes to sleep, and `guest_sleep` limits `torpor sleep`.
"""
