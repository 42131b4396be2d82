"""The MCP server. It is a client of the daemon, and always acts in the `agent` role."""
