"""The services of `torpor fleet up`."""

import socket
import subprocess
import threading

from torpor.daemon.local_fleet.services import SeaweedFS


def test_a_stopped_bucket_has_released_its_port_though_its_relay_ends_late(tmp_path):
    bucket = SeaweedFS(tmp_path / "bucket")
    bucket.process = subprocess.Popen(["sleep", "60"])
    relay = socket.create_server((bucket.address, bucket.port))
    threading.Timer(0.3, relay.close).start()
    bucket.stop()
    assert relay.fileno() == -1
