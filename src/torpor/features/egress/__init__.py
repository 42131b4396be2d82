"""Joins `torpor.network` to sandboxes. `features.egress` is the way in."""
