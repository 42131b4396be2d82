"""What OpenSSH's clients never send to the SFTP server."""

import struct
import subprocess
import sys

import pytest

from torpor.ssh import sftp_server
from torpor.ssh.sftp_server import BAD_MESSAGE, FAILURE, STATUS, UNSUPPORTED


def string(data):
    return struct.pack(">I", len(data)) + data


def serve(data, folder):
    argv = [sys.executable, "-IS", sftp_server.__file__]
    return subprocess.run(argv, input=data, capture_output=True, cwd=folder, timeout=60)


@pytest.mark.parametrize(
    ("kind", "body", "status"),
    [
        (99, b"", UNSUPPORTED),
        (200, string(b"unknown@example.com"), UNSUPPORTED),
        (4, string(b"no handle"), FAILURE),
        (14, string(b"cut short")[:-1], BAD_MESSAGE),
        (14, string(b"no attributes"), BAD_MESSAGE),
        (14, string(b"a\0b") + bytes(4), BAD_MESSAGE),
    ],
)
def test_a_bad_request_is_answered_and_changes_nothing(tmp_path, kind, body, status):
    done = serve(string(struct.pack(">BI", kind, 7) + body) * 2, tmp_path)
    assert done.returncode == 0 and done.stdout.count(struct.pack(">BII", STATUS, 7, status)) == 2
    assert not list(tmp_path.iterdir())


def test_a_request_that_is_too_long_ends_the_server(tmp_path):
    done = serve(b"\xff\xff\xff\xff", tmp_path)
    assert done.returncode == 1 and b"at most 262144" in done.stderr
