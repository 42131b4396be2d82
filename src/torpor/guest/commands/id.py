"""Print this sandbox's id."""

from __future__ import annotations

import argparse
import json

from .. import local


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor id", description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args(argv).json
    answer = local.call("id", {})
    print(json.dumps(answer) if as_json else answer["id"])
    return 0
