"""The checks of a volume's size that every runtime must pass."""

from support.commands import out
from support.waiting import refused

FULL = "No space left on device"


def on_host(home, volume):
    return sum(path.stat().st_blocks * 512 for path in (home.path / "volumes" / volume.id).rglob("*"))


def check_size(home, volume, sandbox):
    """The volume has 8 MiB and is at /data. It is left with 16."""
    assert FULL in sandbox.exec("head -c 32M /dev/zero > /data/big").stderr
    assert 7 << 20 < on_host(home, volume) <= volume.used_bytes() <= 8 << 20
    assert int(out(sandbox, "truncate -s 1G /data/big; stat -c %s /data/big")) <= 8 << 20
    with refused("disk_full"):
        sandbox.files.write("/data/more", bytes(2 << 20))
    sandbox.pause(tier="disk")
    sandbox.resume()
    assert FULL in sandbox.exec("head -c 2M /dev/zero >> /data/big").stderr
    out(sandbox, "rm /data/big; head -c 7M /dev/zero > /data/again")
    volume.update(size_mb=16)
    out(sandbox, "head -c 7M /dev/zero >> /data/again")
