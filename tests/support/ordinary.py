"""A home whose daemon and command line run as a user with no privilege, even when the tests run as root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torpor
from support.homes import TORPOR, Home
from torpor import config, wire
from torpor.sdk import local

UID = 61234 if os.geteuid() == 0 else os.geteuid()  # it needs no entry in /etc/passwd

_DEMOTE = [sys.executable, "-IS", str(Path(__file__).with_name("demote.py")), str(UID)]
_START = "from torpor import config; from torpor.sdk import local; local.ensure_daemon(config.home())"


class OrdinaryHome(Home):
    """Use it as a `Home`. The SDK stays in the test's process, and the daemon that it starts is the user's.

    The user has a cache of their own, which begins with what the tests' cache has unless `empty_cache`.
    `reach` names further folders that the user must be able to get to.
    """

    def __init__(self, name="home", like=None, *, empty_cache=False, reach=(), **env):
        shared = config.cache()
        super().__init__(name, None, **{"TORPOR_POOL_SIZE": "0", **env})
        self.folder = self.root / "user"  # their $HOME
        self.cache = self.folder / "cache"
        self.env["TORPOR_CACHE"] = str(self.cache)
        self.path.mkdir(parents=True, mode=0o700)
        (self.cache / "artifacts").mkdir(parents=True)
        if not empty_cache:
            shutil.copytree(shared / "records", self.cache / "records")
            for artifact in (shared / "artifacts").iterdir():
                (self.cache / "artifacts" / artifact.name).symlink_to(artifact)
        if like is not None:
            ignore = shutil.ignore_patterns(".staged-*")
            shutil.copytree(like.path / "artifacts", self.path / "artifacts", True, ignore, os.link)
        for path in (self.root, *self.root.rglob("*")):
            if path.is_dir() and not path.is_symlink():  # the files are links to another home's
                self.give(path)
        code = Path(torpor.__file__).parent.parent
        tools = os.environ.get("TORPOR_TEST_TOOLS", shared)
        needed = (sys.prefix, sys.base_prefix, code, shared, tools, self.root, *reach)
        self._reach = [os.path.realpath(path) for path in needed if os.path.exists(path)]
        self._autostart = mock.patch.object(local, "ensure_daemon", self._or(local.ensure_daemon))

    def _or(self, original):
        return lambda home: self.start_daemon() if home == self.path else original(home)

    def __enter__(self):
        self._autostart.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._autostart.stop()
        super().__exit__(*error)

    def give(self, path):
        if os.geteuid() == 0:
            os.chown(path, UID, UID)

    def command(self, *argv):
        """The command that runs `argv` as the user."""
        argv = ["env", f"HOME={self.folder}", *map(str, argv)]
        return [*_DEMOTE, *self._reach, "--", *argv] if os.geteuid() == 0 else argv

    def run(self, *argv, check=True, **options):
        options = {"capture_output": True, "text": True, "timeout": 120, "cwd": self.folder, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(self.command(*argv), **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def cli(self, *arguments, **options):
        return self.run(*TORPOR, *arguments, **options)

    def start_daemon(self):
        if not wire.daemon_pid(self.path):
            self.run(sys.executable, "-c", _START)
