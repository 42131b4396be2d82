"""The command line on a terminal of the test's own."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from support.homes import TORPOR


class Screen:
    def __init__(self, *arguments, rows=24, cols=80):
        self.master, self.replica = os.openpty()
        self.modes = termios.tcgetattr(self.replica)
        self.resize(rows, cols)
        self.unread = b""
        stdio = dict.fromkeys(("stdin", "stdout", "stderr"), self.replica)
        self.process = subprocess.Popen(["setsid", "--ctty", "--wait", *TORPOR, *arguments], **stdio)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.replica)

    def resize(self, rows, cols):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, cols, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, pattern, seconds=60):
        """Read past the next match, and return it."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern.encode(), self.unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.unread[-2000:]!r}"
            if select.select([self.master], [], [], 0.1)[0]:
                self.unread += os.read(self.master, 65536)
        self.unread = self.unread[found.end() :]
        return found

    def ask(self, line, pattern, prompt=r"\$ $"):
        self.expect(prompt)
        self.type(f"{line}\r")
        return self.expect(pattern)

    def exit_code(self):
        code = self.process.wait(60)
        assert termios.tcgetattr(self.replica) == self.modes
        return code
