"""Resource limits.

`feature` runs an `enforcer` for each guest's CPU, memory and processes, which also detects a guest agent's
`silence`. `admission` keeps the host's memory from filling up, within `settings`. `quotas` limits each
project.
"""
