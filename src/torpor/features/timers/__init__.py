"""What falls due by the clock: `deadlines` for `ttl`, tiers and `wake_after`, and E2B's `run_timeout`."""
