"""The routes that take an API key. Each module has a `router`."""
