"""What people write by hand."""

import contextlib
import math

from fuzz.targets import CUT, target, text

from torpor import units
from torpor.errors import InvalidError
from torpor.images import dockerfile as dockerfiles
from torpor.images import patterns, words


@target(
    b"ARG V=1\nFROM a:${V:-2} AS b\nENV A=\"x $V\" B='y'\n"
    b'COPY --chown=u ["a", "b"]\nRUN a \\\n# c\n b\nCMD ["x"]',
    b'# escape=`\nFROM a\nLABEL a b\nADD a `\n b\nUSER u\nWORKDIR ${A:+b}\nSHELL ["sh"]\nEXPOSE 80',
)
def dockerfile(data):
    for instruction in dockerfiles.parse(patterns.decode(data, "Dockerfile")):
        with contextlib.suppress(ValueError):
            for word in instruction.words:
                words.expand(word, {"V": "1"}, instruction.escape)


@target(b"# c\n**/*.py[co]\n!a/[^b-d]?\\*\n/build/" + CUT + b"a/e1*/x.pyc")
def dockerignore(data):
    rules, _, path = text(data).partition(CUT.decode())
    ignore = patterns.Ignore(rules)
    ignore.excludes(path.split("/")), ignore.may_keep_below(path.split("/"))


@target(b"1h30m", b"1.5 GiB", b"90")
def durations_and_sizes(data):
    try:
        value = units.parse_duration(text(data))
    except InvalidError:
        value = units.parse_size(text(data))
    assert 0 <= value < math.inf
