"""What runs in a microVM outside the sandbox's processes. A gVisor guest uses none of it."""
