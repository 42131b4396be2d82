"""The one process per home that owns its sandboxes and serves the API."""
