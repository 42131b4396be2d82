"""The agent that runs as PID 1 in every sandbox.

It runs on its own Python 3.11 with the standard library alone, so nothing here imports from the
rest of Torpor, and modules import one another relatively. The host imports `frames` and `streams`.
"""
