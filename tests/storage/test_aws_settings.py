"""Where a bucket's credentials come from. Every metadata address here is a stand-in on loopback."""

import http.server
import json
import os
import threading

import pytest
from support import buckets
from support.waiting import refused

from torpor.checkpoints.archive import aws, jobs
from torpor.checkpoints.archive.location import Location
from torpor.checkpoints.archive.s3 import S3

pytestmark = pytest.mark.slow

KEYS = {"AccessKeyId": buckets.ACCESS_KEY, "SecretAccessKey": buckets.SECRET_KEY}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.asked.append((self.path, self.headers["authorization"]))
        body = b"role"  # an instance's token, and the name of its role
        if self.path == "/container" or self.path.endswith("/role"):
            body = json.dumps(KEYS | {"Token": "", "Expiration": "2099-01-01T00:00:00Z"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(proxy, monkeypatch, tmp_path):
    """A container's and an instance's credentials service. The environment has no keys and no profiles."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name, value in {
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_METADATA_ENDPOINT": server.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url,  # botocore's name for it
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
        }.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def round_trip(url):
    (bucket := S3(url, patience=0, timeout=20)).put("key", b"data")
    assert bucket.get("key") == b"data"


async def test_a_profile_gives_keys_and_a_region(cloud, bucket_url, monkeypatch, tmp_path):
    keys = f"aws_access_key_id = {buckets.ACCESS_KEY}\r\naws_secret_access_key = {buckets.SECRET_KEY}\r\n"
    (tmp_path / "credentials").write_text(f"[work]\r\n{keys}")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    (tmp_path / "config").write_text(f"[profile work]\nregion = eu-west-1\nendpoint_url = {endpoint}\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_REGION")
    await jobs.run(Location(bucket_url, str(tmp_path)), "check")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert aws.read_settings()[1] == {"region": "eu-west-1", "endpoint": endpoint}
    assert not cloud.asked


@pytest.mark.parametrize("token", ["", "a-token"])
def test_a_containers_url_needs_no_token_file(cloud, bucket_url, monkeypatch, token):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.url}/container")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", token)
    round_trip(bucket_url)
    assert cloud.asked == [("/container", token or None)]


def test_a_containers_url_that_is_down_is_an_outage(cloud, bucket_url, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{buckets.free_ports(1)[0]}")
    with refused("archive_unavailable"):
        round_trip(bucket_url)
    assert not cloud.asked


def test_an_instances_role_is_used_where_it_is_named(cloud, bucket_url):
    round_trip(bucket_url)
    assert cloud.asked[-1][0].endswith("/security-credentials/role")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AWS_METADATA_ENDPOINT": ""}, "there are no credentials"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "/token"}, "needs AWS_ROLE_ARN"),
        ({"AWS_PROFILE": "misspelt"}, "misspelt"),
    ],
)
def test_no_source_falls_through_to_an_instances_role(cloud, monkeypatch, changes, words):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with refused("invalid_setting") as caught:
        aws.read_settings()
    assert words in str(caught.value) and not cloud.asked
