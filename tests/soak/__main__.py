"""The command line of `scripts/soak`."""

import argparse
import contextlib
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from support import caps
from support.homes import Home

from soak import mix, month, swarm
from torpor.units import parse_duration, parse_size


class Report:
    """A run's counts, rewritten as they change, so that they outlast a run that ends badly."""

    def __init__(self, folder):
        self.folder, self.counts = folder, {}
        (folder / "trace.log").write_text("")

    def update(self, **counts):
        self.counts |= counts
        (staged := self.folder / "counts.new").write_text(json.dumps(self.counts, indent=1))
        staged.replace(self.folder / "counts.json")

    def trace(self, line):
        with (self.folder / "trace.log").open("a") as file:
            print(time.strftime("%T"), line, file=file)

    def show(self):
        print(json.dumps(self.counts), flush=True)


def _positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def _parser():
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--out", type=Path, help="the folder for counts and logs (default: a new one)")
    shared.add_argument("--memory", type=parse_size, default="4GiB", help="the cap on memory (4GiB)")
    shared.add_argument(
        "--pids", type=_positive, default=2048, help="the cap on processes and threads (2048)"
    )
    shared.add_argument("--time", type=parse_duration, default="2h", help="fail after this long (2h)")
    shared.add_argument("--no-caps", action="store_true", help="you have applied caps yourself")
    parser = argparse.ArgumentParser("scripts/soak", description="Read docs/endurance.md first.")
    runs = parser.add_subparsers(required=True)

    def add(name, module):
        run = runs.add_parser(name, parents=[shared], help=module.__doc__.splitlines()[0])
        run.set_defaults(module=module)
        return run.add_argument

    option = add("mix", mix)
    option("--cycles", type=_positive, default=1000, help="rests and wakes (1000)")
    option("--seed", type=int, default=1)
    option("--victims", nargs="*", choices=mix.VICTIMS, help="kill these from the first step on")
    option("--keep-going", action="store_true", help="after a fault, go on with new sandboxes")
    add("month", month)
    option = add("swarm", swarm)
    option("--agents", type=_positive, default=8)
    option("--turns", type=_positive, default=6, help="calls to the model, for each agent (6)")
    option("--think", type=parse_duration, default="10s", help="the model's mean delay (10s)")
    option("--tokens", type=_positive, default=300, help="a reply's mean length, at 30 a second (300)")
    option("--review", type=parse_duration, default="30s", help="an approval's mean delay (30s)")
    return parser


def _soak(module, report, options):
    with contextlib.redirect_stdout(None), Home(**module.SETTINGS) as home:  # it would print the daemon's log
        report.update(home=str(home.root))
        try:
            with contextlib.redirect_stdout(sys.__stdout__):
                module.run(home, report, **options)
            report.update(passed=True)
        except BaseException as error:
            report.update(passed=False, error=repr(error))
            raise
        finally:
            home.wipe_processes()
            for path in (*home.path.glob("daemon.log*"), *home.path.glob("records.db*")):
                shutil.copy(path, report.folder)


def main():
    options = vars(_parser().parse_args())
    module, out, memory, pids, seconds, no_caps = map(
        options.pop, ("module", "out", "memory", "pids", "time", "no_caps")
    )
    with contextlib.nullcontext([]) if no_caps else caps.groups(memory, pids) as groups:
        (out := out or Path(tempfile.mkdtemp(prefix="torpor-soak-"))).mkdir(parents=True, exist_ok=True)
        print(f"counts and logs are in {out}", flush=True)
        code = caps.supervise(lambda: _soak(module, Report(out), options), groups, seconds)
    print("failed" if code else "passed")
    sys.exit(bool(code))


try:
    main()
except caps.NoCapsError as error:
    sys.exit(f"{error}. Apply caps of your own and pass --no-caps, as docs/endurance.md shows.")
