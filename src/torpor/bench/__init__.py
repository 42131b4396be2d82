"""`torpor bench`: each measure beside its baseline, in the same run, on a daemon of its own.

`suites` has the measures and `measure` their harness. `bare_runsc` and `bare_qemu` give the baselines,
`paused_copies` and `node` set up guests, and `results` and `chart` save and draw the figures.
"""
