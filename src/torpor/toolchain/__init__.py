"""What a sandbox is made of, obtained once into the cache: runsc, an interpreter, the base image.

Everything here blocks. Each `ensure_*` is safe to call from many threads and processes at once, leaves
nothing that is later trusted if it is killed, and only reads one small file once its work is done.

cache, process                build a thing once; run one step of a build
debian, mirror, download      Debian's packages, with no root and no apt
runsc/, qemu, programs        the runtimes, and the host programs that Torpor runs
interpreter, agent            the guest agent's CPython, and its code
image, jail, erofs, cpio      Debian images, the namespaces that they are built in, and two file formats
host                          checks of the host's kernel and disk
"""

from torpor.toolchain.cache import Artifact, Effort, Progress, forget
from torpor.toolchain.erofs import MOUNT_POINTS, make_erofs
from torpor.toolchain.image import BASE_PACKAGES, build_debian_image, ensure_base
from torpor.toolchain.interpreter import ensure_interpreter
from torpor.toolchain.programs import ensure_program

__all__ = [
    "BASE_PACKAGES",
    "MOUNT_POINTS",
    "Artifact",
    "Effort",
    "Progress",
    "build_debian_image",
    "ensure_base",
    "ensure_interpreter",
    "ensure_program",
    "forget",
    "make_erofs",
]
