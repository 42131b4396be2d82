"""What the daemon and the guest's own processes may call. Every module here is imported at boot."""
