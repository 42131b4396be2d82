"""Dockerfiles, build contexts and COPY, without a sandbox."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.archives import entry, folder, symlink, tar

from torpor.errors import TorporError
from torpor.images import context, copying, layers, modes, patterns
from torpor.images.archives import ARCHITECTURE
from torpor.images.dockerfile import parsing, words
from torpor.images.dockerfile.plan import Plan
from torpor.images.recipe import Configure, FromDockerfile, HealthCheck, ImageConfig
from torpor.images.steps import AtUrl, InContext, Inline, InStage, Placing
from torpor.images.tree import Tree, split

NO_CONTEXT = "0" * 64
CLEAN = """ARG TAG=1
FROM busybox:${TAG} AS only
ARG TAG
ARG WHO=nobody
ENV A="x y" B=${MISSING:-fallback} PATH=/opt/bin:$PATH
ENV OLD style  $A
RUN echo one && echo two
COPY --chown=$WHO --chmod=750 ["a b", "/to/"]
LABEL "org.x"='$A'
EXPOSE 80 53/UDP
USER $WHO
SHELL ["/bin/ash", "-c"]
CMD serve $A
ENTRYPOINT ["init"]
VOLUME /data /$WHO
STOPSIGNAL SIGINT
MAINTAINER A Person <a@b.test>
HEALTHCHECK --interval=1m30s --timeout=0s --retries=5 CMD probe $A
"""


def translate(text, **args):
    plan = Plan(FromDockerfile(text=text, context=NO_CONTEXT, args=args))
    stage = plan.order[-1]
    config, steps = ImageConfig(), []
    for instruction in stage.instructions:
        if isinstance(step := stage.step(instruction, config), Configure):
            config = step.applied_to(config)
        else:
            steps.append(step)
    return plan.base(stage), steps, config


def test_every_instruction():
    image, (run, copy), config = translate(CLEAN, TAG="2")
    assert image == "busybox:2"
    assert (run.command, run.env) == (
        ["/bin/sh", "-c", "echo one && echo two"],
        {"TAG": "2", "WHO": "nobody"},
    )
    placing = Placing(sources=["a b"], destination="/to/", owner="nobody", mode="750")
    assert copy.parts == [(InContext(upload=NO_CONTEXT), placing)]
    assert (config.volumes, config.stop_signal) == (["/data", "/nobody"], "SIGINT")
    assert config.maintainer == "A Person <a@b.test>"
    assert config.healthcheck == HealthCheck(command=["/bin/ash", "-c", "probe $A"], interval=90, retries=5)
    assert translate(CLEAN + "HEALTHCHECK none")[2].healthcheck is None
    assert config.env.pop("PATH").startswith("/opt/bin:/usr/local/sbin:")
    assert config.env == {"A": "x y", "B": "fallback", "OLD": "style  x y"}
    assert (config.labels, config.ports, config.user) == ({"org.x": "$A"}, ["53/udp", "80/tcp"], "nobody")
    assert (config.cmd, config.entrypoint) == (["/bin/ash", "-c", "serve $A"], ["init"])


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        (CLEAN.rstrip() + " \\").encode(),
        "".join(
            f"  {word.lower()}\t{rest}  \n\n" for word, rest in (x.split(" ", 1) for x in CLEAN.splitlines())
        ).encode(),
        CLEAN.replace("one && ", "one && \\  \n  # a comment \\\n\n").replace("RUN ", "RUN\\\n ").encode(),
        ("# check=skip=all\n# escape=`\n" + CLEAN.replace("one && ", "one && `\n")).encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert translate(patterns.decode(saved, "Dockerfile")) == translate(CLEAN)


def test_a_file_in_utf_16_is_refused_with_advice():
    with pytest.raises(TorporError, match="Dockerfile line 1: save the file as UTF-8"):
        patterns.decode(CLEAN.encode("utf-16"), "Dockerfile")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        *(
            (line, "dockerfile_unsupported")
            for line in (
                "ONBUILD RUN x",
                "COMMENT x",
                "nonsense",
                "RUN --network=host true",
                "RUN --security=insecure true",
                "RUN --device=gpu true",
                "ADD https://example.com/x.git#main /x",
                "ADD git@example.com:x /x",
            )
        ),
        *(
            (line, "dockerfile_invalid")
            for line in (
                "RUN",
                "RUN []",
                "COPY one",
                "COPY --chmod=u+q a b",
                "ENV A",
                "ENV A=b c",
                'ENV A="open',
                "ENV A=${B^x}",
                "ENV A=${B:?needed}",
                "WORKDIR $UNSET",
                "USER a b",
                "SHELL bash",
                "EXPOSE 70000",
                "ENV A=" + "${A:-" * 5000,
                "RUN a\0b",
                "RUN " + "[" * 50_000,
                "RUN cat <<EOF\nx",
                "COPY a <<EOF\nEOF",
                "COPY --from=7 a b",
                "COPY --from=0 a b",
                "COPY --from=$A a b",
                "COPY --from a b",
                "COPY https://example.com/x /x",
                "ADD --checksum=md5:1 https://example.com/x /x",
                "FROM base AS 1st",
                "RUN --mount=type=disk,target=/x true",
                "RUN --mount=type=cache true",
                "RUN --mount= true",
                "RUN --mount=type=cache,target=/x,size=1 true",
                "RUN --mount=type=cache,target=/x,mode=9 true",
                "RUN --mount=type=tmpfs,target=/.. true",
                "RUN --mount=type=tmpfs,target=/x,size=big true",
                "RUN --mount=type=secret true",
                "RUN --mount=type=ssh,required true",
                "HEALTHCHECK CMD",
                "HEALTHCHECK curl x",
                "HEALTHCHECK --interval=soon CMD x",
                "HEALTHCHECK --retries=1.5 CMD x",
                "STOPSIGNAL -1",
                'VOLUME [""]',
            )
        ),
    ],
    ids=lambda value: value[:30].replace("\0", ""),
)
def test_refusals_give_the_line(line, code):
    with pytest.raises(TorporError, match="line 5:") as caught:
        translate(f"FROM base\n\nRUN a \\\n b\n{line}\n")
    assert caught.value.code == code


@pytest.mark.parametrize("text", ["", "# nothing", "RUN true\nFROM base", "FROM --platform=linux/s390x base"])
def test_a_bad_beginning(text):
    with pytest.raises(TorporError, match="line 1:"):
        translate(text)


def test_shifts_and_quoted_arrows_are_not_here_documents():
    command = 'echo $((1<<x)) $((1 << 20)) "a <<b" <<<word; tee f << NEVER'
    assert translate(f"FROM base\nRUN {command}\n")[1][0].command[2] == command


@pytest.mark.parametrize(
    ("written", "owner"), [(":staff", "0:staff"), ("app:", "app"), ("$UNSET:$UNSET", None)]
)
def test_an_owner_may_lack_a_part(written, owner):
    assert translate(f"FROM base\nCOPY --chown={written} a b")[1][0].parts[0][1].owner == owner


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}b$", "1/1b$"),
        (r"\$A '$A' " + r'"$A \" \n"', '$A $A 1 " \\n'),
        ("${E:-x}|${E-x}|${N-x}|${A:+y}|${E:+y}|${E+y}", "x||x|y||y"),
        ("${N:-${A}2}", "12"),
        ("${F#*.} ${F##*.} ${F%.*} ${F%%.*} ${F#x} ${F%g?}", "tar.gz gz a.tar a a.tar.gz a.tar."),
        ("${F/./-} ${F//./-} ${F/.*./$A} ${F//\\*/x} ${N#*}.", "a-tar.gz a-tar-gz a1gz a.tar.gz ."),
        ("${LONG##*a*a*a*a*a*a*a*a*b}${LONG/a*a*a*a*a*a*a*a*b/}", "a" * 8000),
    ],
    ids=lambda value: value[:30],
)
def test_variables(text, expected):
    assert words.expand(text, {"A": "1", "E": "", "F": "a.tar.gz", "LONG": "a" * 4000}) == expected


STAGES = """ARG LAST=app
FROM --platform=$BUILDPLATFORM tools AS Tools
FROM --platform=linux/s390x foreign AS unused
FROM tools AS build
FROM later AS docs
FROM base AS app
COPY --from=2 /a /a
RUN --mount=from=later,target=/l true
FROM base AS later
FROM $LAST
"""


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, ["tools", "build", "later", "app", ""]),
        ({"target": "BUILD", "platform": f"linux/{ARCHITECTURE}"}, ["tools", "build"]),
        ({"args": {"LAST": "docs"}}, ["docs", ""]),
    ],
)
def test_only_the_stages_that_the_target_needs_are_built(options, order):
    assert [stage.name for stage in Plan(FromDockerfile(text=STAGES, **options)).order] == order


@pytest.mark.parametrize(
    ("text", "options", "code", "words"),
    [
        (STAGES, {"target": "nope"}, "stage_not_found", "it has tools, unused, build"),
        (STAGES, {"target": "unused"}, "wrong_architecture", "line 3:"),
        (STAGES, {"platform": "windows/amd64"}, "wrong_architecture", "windows/amd64"),
        ("FROM x AS a\nCOPY --from=b / /\nFROM a AS b", {}, "dockerfile_invalid", "line 2: .* b -> a -> b"),
        ("FROM x\nRUN <<E\nE ", {}, "dockerfile_invalid", "line 2: a here-document has no end"),
        ("FROM x\n" * 101, {}, "dockerfile_invalid", "line 101: .* 100 stages"),
        ("# syntax=a" + " " * 900_000 + "b\nnonsense", {}, "dockerfile_unsupported", "line 2:"),
    ],
    ids=range(7),
)
def test_bad_stages(text, options, code, words):
    with pytest.raises(TorporError, match=words) as caught:
        Plan(FromDockerfile(text=text, **options))
    assert caught.value.code == code


def test_the_automatic_arguments():
    text = "FROM a:$TARGETARCH AS end\nARG TARGETPLATFORM TARGETSTAGE\n"
    image, _, config = translate(f"{text}ENV A=$TARGETPLATFORM,$TARGETSTAGE,$BUILDOS")
    assert (image, config.env) == (f"a:{ARCHITECTURE}", {"A": f"linux/{ARCHITECTURE},end,"})


HERE = """FROM base
ARG A=1
RUN <<-END
\t# kept \\

\techo $A
\tEND
RUN cat <<ONE >a && cat << 'TWO' >b
1
ONE
FROM 2
TWO
COPY <<a <<"b" /to
"$A" \\$A \\n
a
$A
b
"""


@pytest.mark.parametrize("text", [HERE, "\ufeff" + HERE.replace("\n", "\r\n")], ids=["clean", "windows"])
def test_here_documents(text):
    alone, two, files = translate(text)[1]
    assert alone.command == ["/bin/sh", "-c", "# kept \\\n\necho $A\n"]
    assert two.command[2] == "cat <<ONE >a && cat << 'TWO' >b\n1\nONE\nFROM 2\nTWO"
    assert [(source, placing.destination) for source, placing in files.parts] == [
        (Inline(name="a", text='"1" $A \\n\n'), "/to/"),
        (Inline(name="b", text="$A\n"), "/to/"),
    ]


def test_only_files_of_the_context_are_uploaded():
    text = """FROM base
    COPY --link a <<E /to/
E
    COPY --from=image b /
    ADD c https://example.com/$V/d /to/
    RUN --mount=src=e,dst=/e --mount=from=image,target=/f --mount=type=cache,target=/g --mount=type=ssh true
    """
    assert parsing.context_paths(parsing.parse(text)) == ["a", "c", "e"]
    _, staged, added, run = translate(text)[1]
    assert (staged.parts[0][0], added.parts[1][0]) == (
        InStage(name="image"),
        AtUrl(url="https://example.com//d"),
    )
    assert [(each.target, each.read_only) for each in run.mounts] == [
        ("/e", True),
        ("/f", True),
        ("/g", False),
    ]


@pytest.mark.parametrize("text", ["750", "0644", "a+x", "u=rwX,go=rX", "g+s,o-r", "u-w+x", "a=r", "o+t"])
@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_modes_change_as_with_chmod(tmp_path, text, make):
    make(path := tmp_path / "path")
    expected = modes.changed(path.stat().st_mode, text)
    subprocess.run(["chmod", text, path], check=True)
    assert path.stat().st_mode == expected


def packed_names(root, sources):
    context.pack_context(root, root / "Dockerfile", sources, packed := io.BytesIO())
    packed.seek(0)
    with tarfile.open(fileobj=packed) as archive:
        return {member.name for member in archive if not member.isdir()}


def test_dockerignore_and_sources_choose_what_is_sent(tmp_path):
    names = "a.log src/b.log src/c.pyc d.pyc src/main.py build/x build/keep/y .env README.md other.md"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    rules = "*.log\n# comment\n**/*.pyc\n/build/\n!build/keep\n .env \n*.md\n!README.md\n.dockerignore"
    (tmp_path / ".dockerignore").write_bytes(rules.replace("\n", "\r\n").encode("utf-8-sig"))
    os.mkfifo(tmp_path / "pipe")
    everything = {"src/b.log", "src/main.py", "build/keep/y", "README.md"}
    assert packed_names(tmp_path, ["."]) == packed_names(tmp_path, ["$X", "src"]) == everything
    assert packed_names(tmp_path, ["./s*/*.py", "build"]) == {"src/main.py", "build/keep/y"}


@pytest.fixture
def copy(tmp_path):
    budget = layers.Budget(tmp_path, 1 << 30)

    def tree_of(*entries):
        layers.apply(tree := Tree(), budget.spool(io.BytesIO(tar(*entries)).read), budget, whiteouts=False)
        return tree

    def copy(sources, destination, mtime=0, **options):
        image = tree_of(
            folder("usr/bin"), symlink("bin", "usr/bin"), entry("etc/passwd", b"app:x:5:6::/:/bin/sh")
        )
        files = tree_of(
            entry("a.txt", b"a", mtime=mtime),
            entry("b.txt", b"b"),
            symlink("alias", "/a.txt"),
            entry("root/bin/tool", b"t", uid=3),
            entry("pack.tar", tar(entry("inner", b"i", uid=9))),
        )
        step = Placing(sources=sources, destination=destination, **options)
        return copying.copy(image, files, step, budget)

    return copy


@pytest.mark.parametrize(
    ("sources", "destination", "options", "expected"),
    [
        (["a.txt"], "/new", {}, {"new": 0}),
        (["alias"], "/bin", {}, {"usr/bin/alias": 0}),
        (["../*.txt"], "/x/", {"owner": "app"}, {"x": 5, "x/a.txt": 5, "x/b.txt": 5}),
        (["root"], "/", {}, {"usr/bin": 0, "usr/bin/tool": 0}),
        (["root/bin"], "/x", {"keep_owner": True}, {"x": 0, "x/tool": 3}),
        (
            ["**/tool", "a.txt"],
            "/",
            {"parents": True},
            {"root": 0, "root/bin": 0, "root/bin/tool": 0, "a.txt": 0},
        ),
        (["root/./*/tool"], "/x", {"parents": True}, {"x": 0, "x/bin": 0, "x/bin/tool": 0}),
        (["."], "/", {"exclude": ["*.t*", "root"]}, {"alias": 0}),
        (["*.txt"], "/", {"exclude": ["a*"]}, {"b.txt": 0}),
        (["pack.tar"], "/", {}, {"pack.tar": 0}),
        (["pack.tar", "a.txt"], "/", {"unpack": True}, {"inner": 9, "a.txt": 0}),
    ],
)
def test_copy_puts_files_where_docker_does(copy, sources, destination, options, expected):
    items = copy(sources, destination, **options)
    assert {parts: node.uid for parts, node in items} == {split(path): uid for path, uid in expected.items()}


@pytest.mark.parametrize(
    ("sources", "destination", "options", "code"),
    [
        (["missing"], "/", {}, "copy_source_missing"),
        (["*.none"], "/", {}, "copy_source_missing"),
        (["*.txt"], "/file", {}, "not_a_folder"),
        (["a.txt"], "/etc/passwd/", {}, "not_a_folder"),
        (["a.txt"], "/", {"owner": "ghost"}, "user_not_found"),
    ],
)
def test_bad_copies(copy, sources, destination, options, code):
    with pytest.raises(TorporError) as caught:
        copy(sources, destination, **options)
    assert caught.value.code == code


def test_a_copy_is_identified_by_all_but_times(copy):
    first = copying.identity(copy(["a.txt"], "/f"))
    assert first == copying.identity(copy(["a.txt"], "/f", mtime=99))
    others = [copy(["b.txt"], "/f"), copy(["a.txt"], "/g"), copy(["a.txt"], "/f", mode="700")]
    assert first not in map(copying.identity, others)
