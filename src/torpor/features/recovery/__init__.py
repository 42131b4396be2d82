"""Bringing a dead sandbox back: its latest checkpoint, then the journal of what it was told since."""
