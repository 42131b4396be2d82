"""Run code in an interpreter that `run_code` uses."""

from __future__ import annotations

import argparse
import os
import sys

from .. import local
from ..interpreter import DEFAULT_CONTEXTS


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor code", description=__doc__)
    parser.add_argument("code", nargs="?", help="default: the input")
    parser.add_argument("--context")
    parser.add_argument(
        "--language", type=str.lower, choices=DEFAULT_CONTEXTS, help="default: the context's, or python"
    )
    options = parser.parse_args(argv)
    params = vars(options) | {"code": sys.stdin.read() if options.code is None else options.code}
    events = local.call("code.run", params, os.pipe()[:1])["events"]
    for event in events:
        target = sys.stderr if event["type"] in ("stderr", "error") else sys.stdout
        target.write(event.get("traceback", event.get("text", "")) + "\n" * (event["type"] == "result"))
    return int(any(event["type"] == "error" for event in events))
