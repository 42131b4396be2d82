"""What E2B serves from inside a sandbox, and Torpor from the daemon."""
