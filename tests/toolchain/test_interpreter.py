import subprocess

from torpor import config
from torpor.toolchain import ensure_interpreter

PROGRAM = """#!/.torpor/python/bin/python3 -IS
import argparse, asyncio, bz2, ctypes, fcntl, hashlib, json, lzma, mmap, resource, socket, sys, tarfile
import termios, zlib
assert ctypes.CDLL(None).getuid() == 0
assert zlib.decompress(zlib.compress(b"x")) == b"x"
print(sys.version_info[:2], asyncio.run(asyncio.to_thread(hashlib.sha256)).hexdigest()[:8])
"""


def test_the_interpreter_runs_in_an_empty_root_whatever_the_library_path(tmp_path):
    (tmp_path / ".torpor/python").mkdir(parents=True)
    (tmp_path / "decoys").mkdir()
    for name in ("libc.so.6", "libz.so.1", "libffi.so.8"):
        (tmp_path / "decoys" / name).write_text("not a library")
    (tmp_path / "program").write_text(PROGRAM)
    (tmp_path / "program").chmod(0o755)
    script = 'mount --bind "$0" .torpor/python && LD_LIBRARY_PATH=/decoys exec unshare --root=. /program'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    output = subprocess.check_output([*command, ensure_interpreter(config.cache()).path], cwd=tmp_path)
    assert output == b"(3, 11) e3b0c442\n"
