# Debian's skopeo, into Torpor's cache, for the test of a host that lacks it.
.venv/bin/python -c '
from torpor import config
from torpor.toolchain.programs import fetch_program
fetch_program(config.cache(), "skopeo", print)'
