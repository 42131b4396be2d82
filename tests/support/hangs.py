"""Ways to make the guests of an in-process host stop answering."""

import contextlib
import os
import signal
from pathlib import Path

from support.homes import descendants
from torpor.channel import Channel


def silence(monkeypatch, record):
    """Drop every call to its guest agent, which still shakes hands."""
    write = Channel._write
    monkeypatch.setattr(
        Channel, "_write", lambda self, frame: None if self.sandbox_id == record.id else write(self, frame)
    )


@contextlib.contextmanager
def wedged(home, host, record):
    """Stop its gVisor kernel for the block, so that neither the runtime nor the guest agent answers."""
    keeper = home.keepers()[host.slots.get(record.id).record.instance_id]
    (kernel,) = (
        pid
        for pid, name in descendants(keeper).items()
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox\0")
    )
    process = os.pidfd_open(kernel)
    try:
        signal.pidfd_send_signal(process, signal.SIGSTOP)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, signal.SIGCONT)
        os.close(process)
