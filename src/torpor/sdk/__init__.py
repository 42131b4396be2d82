"""The Python client. Each call is written once, as a coroutine; `modes` makes the blocking form from it."""
