import os
import secrets

import pytest
from support import buckets
from support.chunk_stores import Depot

from torpor.checkpoints.chunks import packs


@pytest.fixture
def depot(tmp_path):
    return Depot(tmp_path)


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "FULL_BYTES", 128 << 10)


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    weed = f"{os.environ['TORPOR_TEST_TOOLS']}/conda/bin/weed"
    with buckets.seaweedfs(weed, tmp_path_factory.mktemp("seaweedfs")) as port:
        yield port


@pytest.fixture
def proxy(seaweedfs, monkeypatch):
    """The way to the bucket, named by the AWS_* variables."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with buckets.Proxy(seaweedfs) as proxy:
        for name, value in buckets.credentials(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def bucket_url(proxy):
    return f"s3://{buckets.BUCKET}/{secrets.token_hex(6)}"
