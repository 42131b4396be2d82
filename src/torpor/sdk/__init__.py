"""The Python client. Each call is written once, as a coroutine of an `Async` class.

    public        the names that `torpor` exports
    blocking      the blocking classes, which `scripts/generate` writes from the `Async` ones
    base          the base classes of handles
    sandbox       `AsyncSandbox`, made of the groups of calls in `approvals`, `checkpoints`, `code`, `egress`,
                  `events`, `exports`, `files`, `lifecycle`, `listeners`, `processes`, `recovery`, `services`
    images, secrets, volumes               the other things that a project holds
    values, file_values, usage, watches    what calls return
    transfers, image_uploads, terminal     streams of bytes
    tunnel        a connection to a port in a sandbox; it and `terminal` connect through `websocket`
    client        which server a call goes to, and when it is retried; `backoff` is for the rate limit
    transport     HTTP, blocking or asynchronous
    local         starting and stopping this machine's daemon

A blocking client's coroutines never suspend, so `transport.finish` runs one without an event loop. A call
must therefore await nothing but its client and other calls. After changing a call, run `scripts/generate`.
"""
