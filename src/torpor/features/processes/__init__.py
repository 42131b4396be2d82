"""What runs in a sandbox.

`commands` runs processes, `code` runs the interpreter's cells, and `last_seen` keeps a resting sandbox's last
processes and output.
"""
