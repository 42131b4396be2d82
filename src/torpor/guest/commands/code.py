"""Run Python in the interpreter that `run_code` uses."""

from __future__ import annotations

import argparse
import os
import sys

from .. import local


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor code", description=__doc__)
    parser.add_argument("code", nargs="?", help="default: the input")
    parser.add_argument("--context")
    options = parser.parse_args(argv)
    params = {"code": sys.stdin.read() if options.code is None else options.code, "context": options.context}
    events = local.call("code.run", params, os.pipe()[:1])["events"]
    for event in events:
        target = sys.stderr if event["type"] in ("stderr", "error") else sys.stdout
        target.write(event.get("traceback", event.get("text", "")) + "\n" * (event["type"] == "result"))
    return int(any(event["type"] == "error" for event in events))
