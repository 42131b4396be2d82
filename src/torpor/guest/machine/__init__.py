"""What runs in a microVM outside the sandbox's processes. A gVisor guest uses none of it.

`steward` holds `VmInit`, the first process. `fuse` serves volumes, and `port` reaches the host.
"""
