"""What people write by hand."""

import math

from fuzz.targets import CUT, target, text

from torpor import units
from torpor.errors import InvalidError
from torpor.images import patterns
from torpor.images.dockerfile.plan import Plan
from torpor.images.recipe import FromDockerfile, ImageConfig


@target(
    b"ARG V=1\nFROM a:${V:-2} AS b\nENV A=\"x $V\" B='y'\n"
    b'COPY --chown=u ["a", "b"]\nRUN a \\\n# c\n b\nCMD ["x"]',
    b'# escape=`\nFROM a\nLABEL a b\nADD a `\n b\nUSER u\nWORKDIR ${V:+b}\nSHELL ["sh"]\nEXPOSE 80',
    b"FROM a AS b\nRUN --mount=type=cache,dst=/c,uid=1 --mount=type=secret,id=s <<-E\n\tx\nE\nFROM b\n"
    b"COPY --from=0 --chmod=u+x a <<E /\n${V#*1} ${V//1/2}\nE\nHEALTHCHECK --interval=1s CMD x\nVOLUME /v",
)
def dockerfile(data):
    source = FromDockerfile(text=patterns.decode(data, "Dockerfile"), context="0" * 64)
    for stage in Plan(source).order:
        for instruction in stage.instructions:
            stage.step(instruction, ImageConfig(env={"V": "1"}))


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
