"""A stand-in for gVisor's releases, on loopback, and scripts that stand in for builds of runsc."""

import contextlib
import functools
import hashlib
import http.server
import io
import os
import tarfile
import threading

FLAGS = "ignore-cgroups", "overlay2", "net-disconnect-ok"


def fake_runsc(version, flags=FLAGS, note=""):
    """A script that says what it is, and runs no guest."""
    listed = "".join(f"echo '  -{flag} value'\n" for flag in flags)
    return f"#!/bin/sh\n# {note}\necho 'runsc version release-{version}'\n{listed}"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class Files:
    """Serves a folder, and lists what it has been asked for."""

    def __init__(self, root):
        self.root, self.asked, self.url = root, [], None

    def publish(self, release, members):
        """Lay a release out as gVisor does. `members` has each file's text by its name in the tarball."""
        (folder := self.root / release / os.uname().machine).mkdir(parents=True, exist_ok=True)
        with tarfile.open(tarball := folder / "gvisor.tar.bz2", "w:bz2") as tar:
            for name, text in members.items():
                (member := tarfile.TarInfo(name)).size = len(text.encode())
                tar.addfile(member, io.BytesIO(text.encode()))
        digest = hashlib.sha512(tarball.read_bytes()).hexdigest()
        (folder / "gvisor.tar.bz2.sha512").write_text(f"{digest}  gvisor.tar.bz2\n")
        return tarball


@contextlib.contextmanager
def serving(root):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            files.asked.append(self.path)

        def log_message(self, *_):
            pass

    files = Files(root)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        files.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield files
        finally:
            server.shutdown()
