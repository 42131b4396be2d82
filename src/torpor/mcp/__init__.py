"""The MCP server. It is a client of the daemon, and always acts in the `agent` role.

`server` has the transports, `toolbox` what tools share, and `sandboxes`, `groups`, `processes` and `files`
the tools. `endings` tells a model why a process has ended. `_scan` is a program that runs in the sandbox.
"""
