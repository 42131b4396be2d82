"""The guest agent's code, laid out as the folder that every guest has at /.torpor/agent."""

from __future__ import annotations

import shutil
from pathlib import Path

import torpor.guest

_SCRIPT = """\
#!/.torpor/python/bin/python3 -IS
import sys
sys.path.insert(0, "/.torpor/agent")
{prologue}from guest.{module} import main
sys.exit(main({arguments}))
"""
_COMPILED = 'sys.pycache_prefix = "/.torpor/state/bytecode"\n'  # filled by guest/methods/bytecode.py
_COMMANDS = {
    "init": ("init", "", ""),
    "torpor": ("cli", "sys.argv[1:]", _COMPILED),
    "sudo": ("cli", '["sudo", *sys.argv[1:]]', _COMPILED),
}


def write_agent(folder: Path) -> None:
    shutil.copytree(
        Path(torpor.guest.__file__).parent,
        folder / "guest",
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
    )
    (folder / "bin").mkdir()
    for name, (module, arguments, prologue) in _COMMANDS.items():
        (folder / "bin" / name).write_text(
            _SCRIPT.format(module=module, arguments=arguments, prologue=prologue)
        )
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() or path.parent.name == "bin" else 0o644)
    (folder / "bin/git").symlink_to("/.torpor/state/git")  # see guest/methods/git.py
