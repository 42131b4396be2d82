import subprocess
import sys


def test_importing_torpor_loads_no_integration():
    program = "import sys, torpor.cli; from torpor import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "torpor.sdk.sandbox" in loaded
    assert [name for name in loaded if name.startswith("torpor.integrations")] == []
