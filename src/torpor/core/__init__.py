"""The kernel: the state of one host, and the lifecycle of its sandboxes. It knows no feature by name.

`host` holds the parts: `slots` (sandboxes in memory), `guest`, `pool`, `booted`, `builds`, `ready_copies`,
`meter`, `events`, `idempotency`, `tasks` and `locks`. `lifecycle` is plain functions on a host, and `moves`
is the table of what each state allows. Features join through `hooks`, and a fleet through `cluster`.
`open_records` and `home_checks` refuse records that do not match the home. `scheduler` runs work that falls
due.
"""
