"""SSH for sandboxes, with no sshd. The server runs on the client's machine, as ssh's `ProxyCommand`.

It turns each SSH channel into ordinary calls of the API, so keys, roles, fleets and recovery need nothing of
their own, and the daemon never parses SSH.

    config        the block for `~/.ssh/config`
    proxy         the server, on standard input and output
    session       a shell, a command or SFTP, as a process in the sandbox
    forwarding    a connection of `-L` or `-D`, as a tunnel
    channel       what those two share
    sftp_server   the program that serves SFTP inside the sandbox
"""
