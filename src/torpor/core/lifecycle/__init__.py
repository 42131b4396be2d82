"""Every change of a sandbox's state or of its guest's process, as plain functions on a `Host`.

The operations are in `creating`, `resting`, `stopping`, `branching`, `history`, `updating` and `ending`. They
share `attaching` (locking and a guest's death), `launching` (starting a guest), `saving` (writing a
checkpoint), `saved_files` (one without memory), `readying` (reading one) and `commits` (the one transaction).
`calls` reaches a guest agent, and `startup` opens a host.
"""
