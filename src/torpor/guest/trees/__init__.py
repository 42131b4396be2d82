"""Trees of files as streams of tar, for the agent and for the SDK's end of a transfer.

Nothing here waits. Long work is a generator that yields between short steps, so that the agent can
answer other calls meanwhile. Paths are bytes, because a name need not be text.
"""
