"""List the hosts that this sandbox was last refused, and why."""

from __future__ import annotations

import argparse
import json
import time

from .. import local


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="torpor denials", description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args(argv).json
    denials = local.call("daemon", {"method": "denials", "params": {}})["denials"]
    if as_json:
        print(json.dumps(denials))
    else:
        for each in denials:
            print(time.strftime("%F %T", time.localtime(each["at"])), each["reason"])
    return 0
