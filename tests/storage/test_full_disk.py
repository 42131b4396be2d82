"""Jobs that run out of room, on a small file system that only they see."""

import json
import subprocess
import sys
from dataclasses import asdict

from support.chunk_stores import pages

_SMALL = 'mount -t tmpfs -o size=1M small "$1" && exec "$0" -m torpor.checkpoints.archive.worker'


def last_word(depot, small_folder, job, **arguments):
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", _SMALL, sys.executable, small_folder]
    request = {"location": asdict(depot.location), "job": job, "arguments": {"project": "main", **arguments}}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        print(json.dumps(request), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readlines()[-1])


def test_a_full_archive_fails_the_save_by_name(depot):
    source = asdict(depot.source("a", pages(1, 1000)))
    said = last_word(depot, depot.root, "save", name="a", sources=[source], about={}, read_back=True)
    assert said["error"]["code"] == "archive_full" and said["error"]["retryable"]


def test_a_full_home_fails_the_fetch_and_leaves_the_archive_whole(depot):
    depot.save("a", pages(1, 1000))
    (small := depot.scratch()).mkdir()
    said = last_word(depot, small, "fetch", name="a", targets={"checkpoint": str(small / "a")})
    assert said["error"]["code"] == "host_disk_full" and said["error"]["retryable"]
    depot.assert_whole()
