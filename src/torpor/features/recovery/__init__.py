"""`recover=True`: restores a dead sandbox's latest checkpoint, and replays the calls made since.

`feature` runs a recovery, with `settings`. `journaled` records calls in the `journal`, with their `bodies`
and `output_digests`, and `replay` makes them again. `checkpointing` keeps the journal short.

`effects` sends each outbound request at most once, with `matching` and `responses`, within an `allowance` of
bytes. `unrecorded` covers the traffic whose responses cannot be recorded.
"""
