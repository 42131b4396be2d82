"""The process that unpacks and packs: a job as JSON on standard input, its result on standard output.

The tree of a large image takes hundreds of MiB and many seconds of Python. In a process of its own it
neither stays in the daemon's memory nor slows its event loop, and it can be killed.
"""

from __future__ import annotations

import contextlib
import errno
import json
import resource
import signal
import stat
import sys
from pathlib import Path
from typing import Any

from torpor import durable
from torpor.errors import DamagedError, InvalidError, LimitError, TorporError, UnavailableError
from torpor.images import archives, copying, flatten, layers
from torpor.images.layers import Budget
from torpor.images.recipe import ImageConfig
from torpor.images.steps import Placing
from torpor.images.tree import Node, Tree, split

_MAX_MEMORY = 4 << 30


def _verified(blob: dict[str, str]) -> Path:
    if durable.digest(path := Path(blob["path"])) != blob["digest"]:
        raise DamagedError(blob["digest"], code="blob_damaged")
    return path


def _load(job: dict[str, Any], budget: Budget) -> Tree:
    tree = flatten.load(_verified(job["root"]))
    budget.contents = sum(len(node.data) for node in {node for _, node in tree.root.walk()})
    for layer in job["layers"]:
        layers.apply(tree, layers.whole(_verified(layer)), budget)
    return tree


def _files(job: dict[str, Any], budget: Budget) -> Tree:
    """What a copy or a mount takes its files from: an uploaded archive, one file, or a stage."""
    files, own = Tree(), Budget(budget.scratch, budget.limit)
    if "archive" in job:
        archive = layers.decompressed(layers.whole(_verified(job["archive"])), own)
        layers.apply(files, archive, own, whiteouts=False)
    elif "file" in job:
        node = Node(stat.S_IFREG | job["mode"], mtime=job["mtime"], data=layers.whole(_verified(job["file"])))
        files.put(files.resolve(split(job["name"])), node)
    else:
        files = _load(job, own)
        files.root.children.pop(b".torpor", None)
    return files


def _new_image(job: dict[str, Any], budget: Budget) -> tuple[Tree, ImageConfig]:
    if "archive" in job:
        return archives.from_archive(_verified(job["archive"]), job["tag"], budget)
    return archives.from_pulled(Path(job["pulled"]), budget) if "pulled" in job else (Tree(), ImageConfig())


def _add_volumes(tree: Tree, paths: list[str]) -> None:
    """Make each VOLUME's folder, which a container would have, unless something is in its way."""
    for path in paths:
        with contextlib.suppress(InvalidError):
            tree.make_folders(tree.resolve(split(path)))


def perform(job: dict[str, Any]) -> dict[str, Any]:
    budget, output = Budget(Path(job["scratch"]), job["limit"]), Path(job["output"])
    facts: dict[str, Any] = {}
    match job["do"]:
        case "import":
            tree, config = _new_image(job, budget)
            if not tree.find(split(config.workdir)):
                for parts, node in copying.new_folders(tree, split(config.workdir), (0, 0)):
                    tree.put(parts, node)
            _add_volumes(tree, config.volumes)
            facts = {"config": config.model_dump(), "warnings": flatten.save(tree, output)}
        case "pack":
            tree = _load(job, budget)
            for account in job["accounts"]:
                copying.owner(tree, account)
            _add_volumes(tree, job.get("volumes", []))
            facts = {"warnings": flatten.save(tree, output)}
        case "check":  # a layer from a guest must not be cached unless it applies
            layers.apply(_load(job, budget), layers.whole(output), budget)
        case "folder":
            tree = _load(job, budget)
            layers.write(
                copying.new_folders(tree, split(job["path"]), copying.owner(tree, job["owner"])), output
            )
        case "extract":
            items = copying.for_mount(_files(job["files"], budget), job["path"])
            layers.write(items, output)
            facts = {"identity": copying.identity(items)}
        case "copy":
            files, step = _files(job["files"], budget), Placing.model_validate(job["step"])
            lenient = job["may_match_nothing"]
            items = copying.copy(_load(job, budget), files, step, budget, may_match_nothing=lenient)
            for node in {node for _, node in items}:
                budget.count(len(node.data))
            layers.write(items, output)
            facts = {"identity": copying.identity(items)}
    return {"digest": durable.digest(output), "facts": facts}


def _outcome(job: dict[str, Any]) -> dict[str, Any]:
    error: TorporError
    try:
        return perform(job)
    except TorporError as raised:
        error = raised
    except MemoryError:
        error = LimitError(
            "the image's list of files does not fit in 4 GiB of memory", code="image_too_large"
        )
    except OSError as raised:
        code = "host_disk_full" if raised.errno in (errno.ENOSPC, errno.EDQUOT) else "cache_unusable"
        error = UnavailableError(f"cannot build in TORPOR_CACHE: {raised}", code=code)
    return {"error": error.to_json()}


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # in a shutdown, the daemon ends it when it is done
        signal.signal(number, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY if hard < 0 else min(hard, _MAX_MEMORY), hard))
    json.dump(_outcome(json.load(sys.stdin)), sys.stdout)
