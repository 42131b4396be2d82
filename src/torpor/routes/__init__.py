"""The HTTP API. A route parses, authorises, calls the core and formats. Modules in `v1` have a `router`."""
