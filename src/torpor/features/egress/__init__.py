"""Joins `torpor.network` to sandboxes.

`feature` gives each sandbox its gateway, proxy and rules, through `adapters`, and `uplink` holds what they
share. `denials` limits the events for refused connections. `requests` makes requests on a sandbox's behalf.
`waking` wakes a sleeping sandbox when a reply comes.
"""
