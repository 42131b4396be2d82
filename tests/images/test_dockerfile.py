"""Dockerfiles, build contexts and COPY, without a sandbox."""

import io
import os
import tarfile

import pytest
from support.archives import entry, folder, symlink, tar

from torpor.errors import TorporError
from torpor.images import context, copying, layers, patterns, words
from torpor.images.recipe import Configure, Copy, FromDockerfile, ImageConfig
from torpor.images.stage import Stage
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
"""


def translate(text, **args):
    stage = Stage(FromDockerfile(text=text, context=NO_CONTEXT, args=args))
    config, steps = ImageConfig(), []
    for instruction in stage.instructions:
        if isinstance(step := stage.step(instruction, config), Configure):
            config = step.applied_to(config)
        else:
            steps.append(step)
    return stage.image, steps, config


def test_every_instruction():
    image, (run, copy), config = translate(CLEAN, TAG="2")
    assert image == "busybox:2"
    assert (run.command, run.env) == (
        ["/bin/sh", "-c", "echo one && echo two"],
        {"TAG": "2", "WHO": "nobody"},
    )
    assert (copy.sources, copy.destination, copy.owner, copy.mode) == (["a b"], "/to/", "nobody", 0o750)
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
                "FROM other",
                "VOLUME /data",
                "HEALTHCHECK NONE",
                "ONBUILD RUN x",
                "COMMENT x",
                "nonsense",
                "COPY --from=build a b",
                "RUN --mount=type=cache,target=/x true",
                "RUN cat <<EOF\nx\nEOF",
                "ADD https://example.com/x /x",
            )
        ),
        *(
            (line, "dockerfile_invalid")
            for line in (
                "RUN",
                "RUN []",
                "COPY one",
                "COPY --chmod=u+x a b",
                "ENV A",
                "ENV A=b c",
                'ENV A="open',
                "ENV A=${B#x}",
                "ENV A=${B:?needed}",
                "WORKDIR $UNSET",
                "USER a b",
                "SHELL bash",
                "EXPOSE 70000",
                "ENV A=" + "${A:-" * 5000,
                "RUN a\0b",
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
    assert len(translate('FROM base\nRUN echo $((1<<x)) "a <<b" <<<word')[1]) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}b$", "1/1b$"),
        (r"\$A '$A' " + r'"$A \" \n"', '$A $A 1 " \\n'),
        ("${E:-x}|${E-x}|${N-x}|${A:+y}|${E:+y}|${E+y}", "x||x|y||y"),
        ("${N:-${A}2}", "12"),
    ],
)
def test_variables(text, expected):
    assert words.expand(text, {"A": "1", "E": ""}) == expected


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
            entry("root/bin/tool", b"t"),
            entry("pack.tar", tar(entry("inner", b"i", uid=9))),
        )
        step = Copy(context=NO_CONTEXT, sources=sources, destination=destination, **options)
        return copying.copy(image, files, step, budget)

    return copy


@pytest.mark.parametrize(
    ("sources", "destination", "options", "expected"),
    [
        (["a.txt"], "/new", {}, {"new": 0}),
        (["alias"], "/bin", {}, {"usr/bin/alias": 0}),
        (["../*.txt"], "/x/", {"owner": "app"}, {"x": 5, "x/a.txt": 5, "x/b.txt": 5}),
        (["root"], "/", {}, {"usr/bin": 0, "usr/bin/tool": 0}),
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
    others = [copy(["b.txt"], "/f"), copy(["a.txt"], "/g"), copy(["a.txt"], "/f", mode=0o700)]
    assert first not in map(copying.identity, others)
