"""Calls that run beside a test."""

from concurrent.futures import ThreadPoolExecutor


class Threads(ThreadPoolExecutor):
    """A pool that does not wait for its calls once the block has failed.

    A call may be waiting in a guest for a step that the test will now never take. It ends when the test's
    fixtures end the sandbox.
    """

    def __exit__(self, kind, *_):
        self.shutdown(wait=kind is None, cancel_futures=kind is not None)
