"""Volumes: named folders that outlive sandboxes.

`store` makes, finds and deletes them, `feature` mounts them, `sizes` limits them, and `files` reaches their
files from the host. `mounts` gives a sandbox the host's own folders in the same way.
"""
