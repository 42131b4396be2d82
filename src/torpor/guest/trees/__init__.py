"""Trees of files as tar streams, for the guest agent and for the SDK's end of a transfer.

Nothing here blocks for long: work is a generator that yields between short steps, so that other calls can
run. Paths are bytes, because a name need not be text.

`walk` lists a tree, `tar` has the headers, `pack` and `unpack` convert, `place` makes writes atomic, `layer`
is the stored form of the writable layer, `differences` compares that with the image, `errors` explains
failures, and `host_disk` checks for space.
"""
