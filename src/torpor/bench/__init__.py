"""`torpor bench`: each measure beside its baseline, in the same run, on a daemon of its own."""
