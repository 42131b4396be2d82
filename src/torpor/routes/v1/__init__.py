"""The routes under /v1, a module for each resource. Each has a `router`, which `app` finds by itself."""
