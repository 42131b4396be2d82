"""E2B's API, translated onto the core: `control` is its REST API, and `inside` what its sandboxes serve."""
