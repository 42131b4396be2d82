"""E2B's REST API: the routes that take an API key. Each module has a `router`.

`creating`, `lifecycle` and `listing` are for sandboxes; `builds`, `templates` and `snapshots` for what they
start from; `secrets` and `volumes` for the stores.
"""
