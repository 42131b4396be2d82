"""scripts/fuzz: each target in a process of its own, under atheris."""

import argparse
import hashlib
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_NOBODY = 65534
_DEMOTE = Path(__file__).parent.parent / "support/demote.py"


def fuzz(name, seconds, folder):
    """A finding is saved, once for each place that raises, and the run goes on."""
    import atheris

    with atheris.instrument_imports(include=["torpor", "h11", "tarfile"]):
        from fuzz import mutations, targets

        target = targets.load()[name]
    logging.disable()
    for number, seed in enumerate(target.seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)

    def attempt(data):
        try:
            target.accepts(data)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = hashlib.sha256(f"{type(error)} {last.filename} {last.lineno}".encode()).hexdigest()[:8]
            if not (path := folder / f"crash-{place}").exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")

    def mutate(data, most, seed):
        chance = random.Random(seed)
        if chance.random() < 0.1:  # libFuzzer shrinks its inputs, which loses their richer parts
            data = chance.choice(target.seeds)
        if (draw := chance.random()) < 0.1:
            return mutations.with_word(data, chance)[:most]
        return ((draw < 0.5 and mutations.with_value(data, chance)) or atheris.Mutate(data, most))[:most]

    options = f"-max_total_time={seconds} -max_len=8192 -timeout=20 -print_final_stats=1".split()
    arguments = [name, *options, f"-artifact_prefix={folder}/", str(folder / "corpus")]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


def supervise(name, seconds, folder):
    """Returns whether it found nothing."""
    for part in ("corpus", "scratch"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*-*"):
        old.unlink()
    # libFuzzer's own handler of a timeout can hang.
    argv = ["timeout", "--foreground", "-sKILL", str(seconds + 120), sys.executable, "-m", "fuzz", name]
    argv += [f"--seconds={seconds}", f"--folder={folder}", "--inside"]
    if os.geteuid() == 0:  # some targets unpack files, and a fault in one must not harm the machine
        for path in (folder, *folder.iterdir()):
            os.chown(path, _NOBODY, _NOBODY)
        reach = [os.path.realpath(each) for each in (sys.prefix, sys.base_prefix, folder, *sys.path)]
        argv = [sys.executable, "-IS", _DEMOTE, str(_NOBODY), *filter(os.path.isdir, reach), "--", *argv]
    done = subprocess.run(
        argv,
        env=os.environ | {"TMPDIR": str(folder / "scratch")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    (folder / "log").write_bytes(done.stdout)
    inputs, edges = (
        re.findall(pattern, done.stdout) or [0] for pattern in (rb"executed_units: (\d+)", rb" cov: (\d+)")
    )
    findings = [path for path in sorted(folder.glob("*-*")) if not path.suffix]
    print(
        f"{name}: {int(inputs[-1]):,} inputs, {int(edges[-1]):,} edges, {len(findings)} findings", flush=True
    )
    for path in [*findings, *([folder / "log"] if done.returncode else [])]:
        print(f"  see {path}", flush=True)
    return not findings and not done.returncode


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description="Fuzz Torpor's own parsers.")
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument("--folder", type=Path, help="for inputs and findings; give it again to go on")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return fuzz(given.targets[0], given.seconds, given.folder)
    from fuzz import targets

    known = targets.load()
    if unknown := set(given.targets) - known.keys():
        parser.error(f"there is no target {min(unknown)!r}; choose from {', '.join(known)}")
    if given.seconds < 1:
        parser.error("--seconds must be 1 or more")
    folder = given.folder or Path(tempfile.mkdtemp(prefix="torpor-fuzz-"))
    clean = [supervise(name, given.seconds, folder.resolve() / name) for name in given.targets or known]
    sys.exit(not all(clean))


main()
