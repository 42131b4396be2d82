"""Torpor: a Linux computer for an AI agent that costs nothing while it waits."""
