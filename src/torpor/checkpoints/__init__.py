"""The bytes of checkpoints, and of what they need in order to run again."""
