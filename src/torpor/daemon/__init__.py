"""The one process for each home, which owns its sandboxes and serves the API.

`__main__` starts it in the background, and `server` runs it, with `logs`, `tls`, `malloc` and `signals`.
`middleware` wraps each request, and `mounts` adds the routes outside /v1. `systemd` queries systemd, and
`systemd_unit` writes the service. In a fleet, `forwarding` picks the host for a call and `relay` carries it
there. `local_fleet` runs a whole fleet on one machine.
"""
