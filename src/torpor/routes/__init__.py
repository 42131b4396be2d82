"""The HTTP API. A route parses, authorises, calls the core and formats; each module in `v1` has a `router`."""
