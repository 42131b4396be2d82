"""The features: all that the daemon does beyond the bare lifecycle. `registry` lists them in hook order.

Most are folders, whose `__init__.py` maps them. The single files are `activity` (who waits for a command),
`guest_checkpoint` (`torpor checkpoint` inside a guest), `serving` (the daemon's TCP sockets) and `shutdown`
(saving every sandbox when the host goes down).
"""
