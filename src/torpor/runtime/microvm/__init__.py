"""Guests in QEMU virtual machines, each with a Linux kernel of its own."""
