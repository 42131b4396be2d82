"""The guest agent, which runs as PID 1 in every sandbox.

It runs on its own Python 3.11 with the standard library alone, so nothing here imports from the rest of
Torpor, and modules import one another relatively. The host imports the wire code.

Start: `init`, `system`, `libc_layer`. Shared state: `agent`. The channel: `frames`, `streams`, `pipe`,
`host_pipe`, `tunnel`. What the daemon may call: `methods`. Processes: `process`, `process_input`,
`process_output`, `output`, `digest`, `terminal`, `spawning`, `spawner`, `spawner_client`, `shells`,
`profiles`, `startup`, `users`. Cells: `contexts`, `languages`, `interpreter`. Files: `paths`, `trees`,
`autosave`, `inotify`, `steps`, `quiesce`. Network: `names`, `proxy_env`. The in-guest `torpor` command:
`cli`, `commands`, `local`, `local_server`, `wakeup`. MicroVMs: `machine`.
"""
