"""Layers and image archives, written the way other tools write them."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

from torpor.images.archives import ARCHITECTURE


def entry(name, data=b"", kind=tarfile.REGTYPE, mode=0o644, **fields):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size = kind, mode, len(data)
    for key, value in fields.items():
        setattr(member, key, value)
    return member, data


def folder(name, mode=0o755, **fields):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=target)


def tar(*entries):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def busybox():
    """The entries of a root file system that holds one static program and no accounts."""
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return [
        entry("bin/busybox", Path("/bin/busybox").read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
    ]


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _config(layers, architecture, config):
    rootfs = {"type": "layers", "diff_ids": [_digest(layer) for layer in layers]}
    return json.dumps(
        {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
    ).encode()


def oci(layers, architecture=ARCHITECTURE, *, index=False, **config):
    """An OCI layout as a tar. With `index`, its image sits in a list of platforms."""
    blobs = {}

    def described(kind, data):
        blobs[_digest(data)] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": _digest(data), "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "config": described("config.v1+json", _config(layers, architecture, config)),
        "layers": [described("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0)) for layer in layers],
    }
    top = described("manifest.v1+json", json.dumps(manifest).encode())
    if index:
        top["platform"] = {"os": "linux", "architecture": architecture}
        top = described("index.v1+json", json.dumps({"schemaVersion": 2, "manifests": [top]}).encode())
    return tar(
        entry("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
        entry("index.json", json.dumps({"schemaVersion": 2, "manifests": [top]}).encode()),
        *(entry(f"blobs/{digest.replace(':', '/')}", data) for digest, data in blobs.items()),
    )


def docker_save(images):
    """From {tag: layers}."""
    files, manifest = [], []
    for number, (tag, layers) in enumerate(images.items()):
        names = [f"{number}-{index}/layer.tar" for index in range(len(layers))]
        files += [entry(f"{number}.json", _config(layers, ARCHITECTURE, {})), *map(entry, names, layers)]
        manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": names})
    return tar(*files, entry("manifest.json", json.dumps(manifest).encode()))
