"""Converts between a tree and an image file.

It adds the mount points that every image must hold, and carries the extended attributes that gVisor cannot
read from EROFS.
"""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path

from torpor.images import erofs
from torpor.images.tree import Node, Tree, folder, show, split
from torpor.toolchain import MOUNT_POINTS
from torpor.units import MIB

# gVisor cannot open an EROFS inode that has extended attributes. So they are listed in this file, and
# the guest agent sets them at boot (guest/methods/xattrs.py), which copies those files to the writable layer.
_XATTRS = split("/.torpor/xattrs.json")
_MAX_XATTR_FILES = 10_000
_MAX_XATTR_BYTES = 64 * MIB


def load(path: Path) -> Tree:
    tree = erofs.read(path)
    if listing := tree.find(_XATTRS):
        for name, attributes in json.loads(listing.read())["files"].items():
            if node := tree.find(split(name), follow=False):
                node.xattrs = {key: bytes.fromhex(value) for key, value in attributes.items()}
    return tree


def _list_xattrs(tree: Tree, warnings: list[str]) -> dict[str, dict[str, str]]:
    files: dict[str, dict[str, str]] = {}
    budget = _MAX_XATTR_BYTES
    lost = []
    for parts, node in tree.root.walk():
        if not node.xattrs:
            continue
        kept = {
            key: value.hex()
            for key, value in sorted(node.xattrs.items())
            if key.startswith("user.") and not key.startswith("user.overlay.")
        }
        cost = len(node.data) + sum(len(key) + len(value) for key, value in kept.items())
        if kept and cost <= budget and len(files) < _MAX_XATTR_FILES:
            files["/" + os.fsdecode(b"/".join(parts))] = kept
            budget -= cost
        elif kept or "security.capability" in node.xattrs:
            lost.append(parts)
    if lost:
        warnings.append(
            f"sandboxes will not see the extended attributes of {show(lost[0])} ({len(lost)} in all)"
        )
    return files


def save(tree: Tree, target: Path) -> list[str]:
    """Write the image, and return warnings for the build's log."""
    warnings: list[str] = []
    tree.root.children.pop(_XATTRS[0], None)
    tree.root.mode |= 0o555  # an archive of a private folder would lock every other user out
    for name, permissions in MOUNT_POINTS.items():
        if not ((node := tree.find(split(name), follow=False)) and node.is_folder):
            tree.put(split(name), folder(permissions=permissions))
    if files := _list_xattrs(tree, warnings):
        tree.put(
            _XATTRS, Node(stat.S_IFREG | 0o600, data=json.dumps({"version": 1, "files": files}).encode())
        )
    for parts in erofs.write(tree, target)[:10]:
        warnings.append(f"gVisor cannot list {show(parts)}: it has many names longer than 120 bytes")
    return warnings
