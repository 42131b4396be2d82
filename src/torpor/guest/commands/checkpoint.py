"""Take a checkpoint of this sandbox and print its id."""

from __future__ import annotations

import argparse
import json
import os

from .. import local


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor checkpoint", description=__doc__)
    parser.add_argument("name", nargs="?")
    parser.add_argument(
        "--name", dest="option", metavar="NAME", help="to roll back to; it ends with the sandbox"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    # This process is inside the checkpoint. When that is restored, the key gets it the same answer.
    params = {"name": options.option or options.name, "key": os.urandom(16).hex()}
    answer = local.call("daemon", {"method": "checkpoint", "params": params})
    print(json.dumps(answer) if options.json else answer["id"])
    return 0
