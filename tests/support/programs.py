"""What the proof puts each program through, and a way to talk to one."""

import os
import re
import tempfile
from pathlib import Path

from support.waiting import until
from torpor.bench import node


def survivors(sandbox):
    """Two pauses to disk and a fork. Returns the source and the fork, both running."""
    instances = {sandbox.info().instance_id}
    for _ in range(2):
        sandbox.pause("disk")
        assert sandbox.info().tier == "disk"
        sandbox.resume()
        sandbox.exec("true", check=True)
        instances.add(sandbox.info().instance_id)
    assert len(instances) == 3  # each time it was restored, not thawed
    return {"source": sandbox, "fork": sandbox.fork()[0]}


def shell(sandbox, command, **options):
    return sandbox.exec(command, check=True, timeout=240, **options).stdout.strip()


class Dialogue:
    """A process whose output goes to the file NAME.out. Only what it says from now on counts."""

    def __init__(self, sandbox, name):
        self.sandbox, self.process, self.path = sandbox, sandbox.process(name), f"/tmp/{name}.out"
        self.offset = sandbox.files.stat(self.path).size

    @classmethod
    def start(cls, sandbox, name, command, **options):
        sandbox.files.write(f"/tmp/{name}.out", "")
        sandbox.spawn(f"read -r go; exec >> /tmp/{name}.out 2>&1; {command}", name=name, **options)
        dialogue = cls(sandbox, name)
        dialogue.process.write("\n")
        return dialogue

    def _unread(self):
        return self.sandbox.files.read(self.path)[self.offset :]

    def expect(self, pattern):
        """Read past the next match, and return its last group."""
        try:
            found = until(lambda: re.search(pattern.encode(), self._unread(), re.DOTALL), 120, every=0.2)
        except AssertionError:
            raise AssertionError(f"no {pattern!r} in {self._unread()[-3000:]!r}") from None
        self.offset += found.end()
        return found[found.lastindex or 0].decode()

    def ask(self, line, pattern, end="\n"):
        self.process.write(line + end)
        return self.expect(pattern)


def install_vite(sandbox):
    """The test tools' Node as `node.NODE`, and Vite in ~/app."""
    tools = Path(os.environ["TORPOR_TEST_TOOLS"])
    with tempfile.TemporaryDirectory() as folder:
        node.pack(tools / "conda/bin/node", archive := Path(folder, "node.tar"))
        sandbox.files.upload(archive, "node.tar")
    shell(sandbox, "tar -xf node.tar -C /tmp --exclude node/npm && rm node.tar")
    sandbox.files.upload(tools / "vite/node_modules", "app/node_modules")
