"""What `torpor fleet up` leaves within reach of the machine's other users."""

import os
import re
import stat
import subprocess
from pathlib import Path

import httpx
import psycopg
import pytest
from support.fleets import ADDRESS

pytestmark = pytest.mark.slow


def listening(service):
    """The addresses in this network, Unix sockets included, at which it or a child of it listens."""
    pid = service.process.pid
    pids = {str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()}
    lines = subprocess.check_output(["ss", "-Hlnptux"], text=True, timeout=60).splitlines()
    return [line.split()[4] for line in lines if pids & set(re.findall(r"pid=(\d+)", line))]


def test_the_bucket_shows_only_its_s3_port_which_takes_a_key(services):
    _, bucket = services
    found = listening(bucket)
    assert [each for each in found if not each.startswith("/")] == [f"{ADDRESS}:{bucket.port}"]
    assert {Path(each).parent for each in found if each.startswith("/")} == {bucket.folder}
    assert os.path.samefile(f"/proc/{bucket.process.pid}/root/tmp", bucket.folder)
    assert list(bucket.folder.glob("seaweedfs-*-grpc-*.sock"))
    for method in ("GET", "PUT", "DELETE"):
        url = f"{bucket.variables['AWS_ENDPOINT_URL']}/torpor/ready"
        assert httpx.request(method, url, trust_env=False, timeout=60).status_code == 403


def test_the_database_shows_only_its_port_which_takes_a_password(services):
    database, _ = services
    assert listening(database) == [f"{ADDRESS}:{database.port}"]
    for user, words in (("torpor", "password authentication failed"), ("postgres", "no pg_hba.conf entry")):
        with pytest.raises(psycopg.OperationalError, match=words):
            psycopg.connect(database.url(), user=user, password="wrong", connect_timeout=30)


def test_their_files_and_logs_are_private(services):
    modes = [stat.S_IMODE(path.stat().st_mode) for each in services for path in (each.folder, each.log)]
    assert modes == [0o700, 0o600] * 2
