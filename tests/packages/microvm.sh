# QEMU and the guest's kernel, into Torpor's cache, so that no test's time includes the download.
.venv/bin/python -c '
from torpor import config
from torpor.toolchain.qemu import ensure_qemu
ensure_qemu(config.cache())'
