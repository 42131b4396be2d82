"""The API of envd, E2B's in-sandbox daemon, and of its code interpreter. Torpor serves both from the host.

`routing` authorises a request and makes its `context`. `rpc` is the Connect protocol, for `commands`,
`filesystem` and `watching`. `transfers` uploads and downloads, `interpreter` runs cells, and `ports` forwards
other traffic.
"""
