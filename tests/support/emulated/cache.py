"""The emulated host's copy of Torpor's cache."""

import functools
import re
import shutil
import stat

from torpor import config, toolchain
from torpor.images import flatten
from torpor.toolchain.cache import ensure, silent
from torpor.toolchain.qemu import ensure_qemu

_FOR_PYTHON = re.compile(
    rb"(etc|home)/.*|usr/bin/(bash|dash|python3[\d.]*)|usr/lib/python3\.\d+/(?!config-).*"
    rb"|usr/lib/[^/]+/(ld-linux.*|lib(c|m|z|expat|ffi|sqlite3|tinfo)\.so.*)"
)


def copy_cache(target, *, python_only, microvm):
    """With `python_only`, the image `base` holds only Python and the shells.

    A daemon hashes an image before it first runs it, and all of `base` takes an emulated CPU 10 s.
    """
    shutil.copytree(config.cache() / "records", target / "records")
    (target / "artifacts").mkdir()
    wanted = [
        toolchain.ensure_interpreter,
        *[toolchain.ensure_base] * (not python_only),
        *[ensure_qemu] * microvm,
    ]
    for path in (obtain(config.cache()).path for obtain in wanted):
        copy = functools.partial(shutil.copytree, symlinks=True) if path.is_dir() else shutil.copy
        copy(path, target / "artifacts" / path.name)
    if python_only:
        base = toolchain.ensure_base(config.cache()).path
        key, _, _ = base.name.rpartition("-")
        ensure(target, key, lambda work: _keep_only_python(base, work / "image"), silent)


def _keep_only_python(image, target):
    tree = flatten.load(image)
    for parts, node in list(tree.root.walk()):
        if stat.S_ISREG(node.mode) and not _FOR_PYTHON.fullmatch(b"/".join(parts)):
            del tree.find(parts[:-1]).children[parts[-1]]
    flatten.save(tree, target)
    return target
