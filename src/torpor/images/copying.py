"""The layers that need no sandbox: copied files and new folders."""

from __future__ import annotations

import dataclasses
import os
import re
import stat
from collections.abc import Iterator

from torpor.errors import InvalidError
from torpor.images import layers, modes, patterns
from torpor.images.layers import Budget
from torpor.images.steps import Placing
from torpor.images.tree import Extent, Node, Parts, Tree, folder, show, split
from torpor.units import MIB

Items = list[tuple[Parts, Node]]


def _account(tree: Tree, table: str, name: str) -> list[str] | None:
    node = tree.find(split(table))
    text = node.read().decode(errors="replace") if node and len(node.data) <= 16 * MIB else ""
    rows = [row for line in text.splitlines() if len(row := line.split(":")) > 3 and _is_id(row[2])]
    return next((row for row in rows if row[2 if _is_id(name) else 0] == name), None)


def _is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,10}", text)) and int(text) < 2**32 - 1


def owner(tree: Tree, spec: str) -> tuple[int, int]:
    """The ids of `user`, `user:group` or their numbers, by the image's own accounts."""

    def number(table: str, name: str) -> tuple[int, list[str] | None]:
        row = _account(tree, table, name)
        if not (row or _is_id(name) or name == "root"):
            raise InvalidError(f"the image's {table} has no {name!r}; add it first", code="user_not_found")
        return int(row[2]) if row else 0 if name == "root" else int(name), row

    user, _, group = spec.partition(":")
    uid, row = number("/etc/passwd", user)
    return uid, number("/etc/group", group)[0] if group else int(row[3]) if row and _is_id(row[3]) else uid


def new_folders(tree: Tree, path: Parts, ids: tuple[int, int]) -> Items:
    """The folders that the tree lacks for `path` to be one."""
    resolved = tree.resolve(path)
    items = []
    for depth in range(1, len(resolved) + 1):
        if (node := tree.find(resolved[:depth])) is None:
            items.append((resolved[:depth], folder(*ids)))
        elif not node.is_folder:
            raise InvalidError(f"{show(resolved[:depth])} is a file, not a folder", code="not_a_folder")
    return items


def _missing(pattern: str) -> InvalidError:
    return InvalidError(
        f"{pattern!r} is not in the build context or the stage, or .dockerignore excludes it",
        code="copy_source_missing",
    )


def _matching(files: Tree, pattern: str, *, deep: bool = False) -> list[Parts]:
    """The paths that a pattern names. With `deep`, `**` stands for any number of folders."""
    found: list[Parts] = [()]
    for part in patterns.parts(f"/{pattern}"):  # as in Docker, ".." stops at the root
        folders = [(parts, files.find(parts) or folder()) for parts in found]
        if deep and part == "**":
            found = list(dict.fromkeys(path for parts, node in folders for path, _ in node.walk(parts)))
            continue
        found = [
            (*parts, name)
            for parts, node in folders
            for name in sorted(node.children)
            if os.fsdecode(name) == part or patterns.matches_name(part, os.fsdecode(name))
        ]
    found = [parts for parts in found if files.find(parts)]
    if not found and not re.search(r"[*?\[]", pattern):
        raise _missing(pattern)
    return found


def _with_parents(files: Tree, patterns_given: list[str]) -> Node:
    """A folder that holds each match below its own parents. Those before a `/./` are left out."""
    chosen = Tree()
    for pattern in patterns_given:
        skipped = len(patterns.parts("/" + pattern.partition("/./")[0])) if "/./" in pattern else 0
        for parts in _matching(files, pattern, deep=True):
            holder = chosen.root
            for depth in range(skipped + 1, len(parts)):
                parent = dataclasses.replace(files.find(parts[:depth]) or folder(), children={})
                holder = holder.children.setdefault(parts[depth - 1], parent)
            if len(parts) <= skipped:
                holder.children |= (files.find(parts) or folder()).children
            elif node := files.find(parts, follow=False):
                holder.children[parts[-1]] = node
    return chosen.root


def _sources(files: Tree, step: Placing) -> list[tuple[bytes, Node]]:
    if step.parents:
        return [(b"", _with_parents(files, step.sources))]
    found = [parts for pattern in step.sources for parts in _matching(files, pattern)]
    return [(b"".join(parts[-1:]), node) for parts in found if (node := files.find(parts))]


def copy(tree: Tree, files: Tree, step: Placing, budget: Budget, *, may_match_nothing: bool = False) -> Items:
    """What `step` adds to the tree. Its destination is absolute, and names a folder if it ends in a slash."""
    ids, sources = owner(tree, step.owner or "0:0"), _sources(files, step)
    if not (sources or may_match_nothing):
        raise InvalidError(f"nothing in the build context matches {step.sources}", code="copy_source_missing")
    destination, ignore = split(step.destination), patterns.Ignore("\n".join(step.exclude))
    present = tree.find(destination)
    into_folder = step.destination.endswith("/") or bool(present and present.is_folder)
    if len(sources) > 1 and not into_folder:
        raise InvalidError("with several sources, the destination must end in /", code="not_a_folder")
    items: Items = []

    def add(parts: Parts, node: Node) -> None:
        tree.put(parts, node)
        items.append((parts, node))

    def is_excluded(parts: Parts) -> bool:
        return bool(step.exclude) and ignore.excludes(list(map(os.fsdecode, parts)))

    for name, source in sources:
        if not source.is_folder and is_excluded((name,)):
            continue
        keeps_owner = step.keep_owner and step.owner is None
        if step.unpack and isinstance(source.data, Extent) and layers.is_tar(source.data):
            unpacked = Tree()
            layers.apply(unpacked, layers.decompressed(source.data, budget), budget, whiteouts=False)
            source, keeps_owner = unpacked.root, step.owner is None
        target = (*destination, name) if into_folder and not source.is_folder else destination
        created = new_folders(tree, target if source.is_folder else target[:-1], ids)
        if created and source.is_folder and step.keep_owner:  # a stage's folder comes as it was
            made = created[-1][1]
            made.mode = modes.changed(source.mode, step.mode)
            made.uid, made.gid = (source.uid, source.gid) if keeps_owner else ids
        for parts, node in created:
            add(parts, node)
        copies: dict[Node, Node] = {}
        for parts, node in source.walk(target):
            if (node is source and node.is_folder) or is_excluded(parts[len(target) :]):
                continue
            if node not in copies:
                copies[node] = dataclasses.replace(node, children={})
                if not keeps_owner:
                    copies[node].uid, copies[node].gid = ids
                if step.mode and not stat.S_ISLNK(node.mode):
                    copies[node].mode = modes.changed(node.mode, step.mode)
            # A folder goes through a link, such as /bin to /usr/bin. Anything else replaces the link.
            resolved = tree.resolve(parts, follow=node.is_folder)
            if (former := tree.find(resolved, follow=False)) and former.is_folder != node.is_folder:
                raise InvalidError(f"{show(parts)} would swap a file and a folder", code="not_a_folder")
            if resolved:
                add(resolved, copies[node])
    return items


def for_mount(files: Tree, path: str) -> Items:
    """The file or folder at `path`, under the name `content`. A guest cannot make devices or capabilities."""
    if (source := files.find(split(path))) is None:
        raise _missing(path)
    kept = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
    items = [(parts, node) for parts, node in source.walk((b"content",)) if stat.S_IFMT(node.mode) in kept]
    for _, node in items:
        node.xattrs = {}
    return items


def identity(items: Items) -> str:
    """A digest of all but the times, so that a fresh checkout of the same files finds the cached steps."""
    first: dict[Node, Parts] = {}

    def described() -> Iterator[bytes]:
        for parts, node in items:
            facts = (parts, first.setdefault(node, parts), node.mode, node.uid, node.gid, node.device)
            yield repr((*facts, node.xattrs, len(node.data))).encode()
            yield from node.chunks()

    return layers.sha256(described())
