"""Volumes: named folders that outlive sandboxes.

`store` makes, finds and deletes them, `feature` mounts them, `sizes` limits them, and `files` reaches their
files from the host.
"""
