"""The MCP server. It is a client of the daemon, and always acts in the `agent` role.

`server` has the transports, `toolbox` what tools share, and `sandboxes`, `processes` and `files` the tools.
"""
