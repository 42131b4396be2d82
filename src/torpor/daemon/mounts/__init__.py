"""Routes outside /v1. Each module here has `mount(app)`, which adds its own to the application."""
