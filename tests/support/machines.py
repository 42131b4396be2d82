"""Emulated microVMs, all of one size, so that they share a booted checkpoint."""

from torpor import Sandbox

EMULATED = {"TORPOR_MICROVM_ACCEL": "tcg", "TORPOR_POOL_SIZE": "0"}
SIZE = {"runtime": "microvm", "memory_mb": 256, "disk_mb": 256}


def create(**options):
    return Sandbox.create(**SIZE, **options)
