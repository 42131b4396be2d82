"""Which build of runsc is chosen. These are scripts; `tests/setup/test_releases.py` has real guests."""

import os
import socket

import pytest
from support.releases import fake_runsc, script, serving
from support.waiting import refused

from torpor import config
from torpor.bench.measure import open_bench
from torpor.errors import SetupError
from torpor.toolchain import Effort, cache
from torpor.toolchain.runsc import builds, choice, sources
from torpor.toolchain.runsc.sources import LATEST, PINNED

DEBIANS, LATER = "20240729.0", "20990101.0"


class Host:
    """A cache, a PATH and a mirror. A build fails its self-test if its text says so."""

    def __init__(self, folder, mirror):
        self.cache, self.bin, self.mirror, self.tested = folder / "cache", folder / "bin", mirror, []

    def publish(self, release, version=None, note=""):
        members = {
            "./runsc": fake_runsc(version or release, note=note),
            "./gvisor-bin/gvisor_sentry": "kernel",
        }
        return self.mirror.publish(release, members)

    def choose(self, effort=Effort.USUAL):
        return choice.choose(self.cache, self._test, cache.silent, effort)

    def _test(self, build):
        self.tested.append(builds.build_of(build).version)
        if "fails" in (text := (build / "runsc").read_text()):
            raise SetupError("it failed its self-test", code="self_test_failed")
        return {"interrupts": "interrupts" in text, "untested": ""}


@pytest.fixture
def host(tmp_path, monkeypatch):
    debians = script(tmp_path / "debian/runsc", fake_runsc(DEBIANS))
    monkeypatch.setattr(sources, "from_debian", lambda to, progress: sources.from_host(to, debians, progress))
    with serving(tmp_path / "served") as mirror:
        for name, value in (
            ("TORPOR_RUNSC_MIRROR", mirror.url),
            ("no_proxy", "127.0.0.1"),
            ("PATH", tmp_path / "bin"),
        ):
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("TORPOR_RUNSC")
        yield Host(tmp_path, mirror)


def test_the_pinned_release_is_the_default_and_is_downloaded_and_tested_once(host):
    host.publish(LATEST, LATER)
    extra = {"containerd-shim-runsc-v1": "", "gvisor-bin/../../outside": "", "/gvisor-bin/absolute": ""}
    host.mirror.publish(PINNED, {"runsc": fake_runsc(PINNED), "gvisor-bin/gvisor_sentry": "kernel", **extra})
    chosen = host.choose()
    folder, asked = chosen.artifact.path, len(host.mirror.asked)
    assert (chosen.version, builds.flaws(chosen.version)) == (PINNED, None)
    found = {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in folder.rglob("*")}
    assert found == dict.fromkeys(("runsc", "gvisor-bin", "gvisor-bin/gvisor_sentry"), 0o755)
    assert not list(host.cache.rglob("outside"))
    assert host.choose().artifact == host.choose(Effort.SETUP).artifact == chosen.artifact
    assert (host.tested, len(host.mirror.asked)) == ([PINNED], asked)


def test_a_mirror_may_be_of_the_folder_above(host):
    host.publish(f"release/{PINNED}", PINNED)
    assert host.choose().version == PINNED


def test_another_kernel_has_the_build_tested_again(host, monkeypatch):
    host.publish(PINNED)
    host.choose()
    monkeypatch.setattr(choice, "_host", lambda: ("another kernel",))
    with cache.read_only():  # as in `torpor doctor`, which keeps no result
        host.choose()
    host.choose()
    host.choose()
    assert host.tested == [PINNED] * 3


def test_an_altered_release_is_an_error_and_no_reason_to_fall_back(host):
    with host.publish(PINNED).open("ab") as tarball:
        tarball.write(b"\0")
    with refused("checksum_mismatch") as caught:
        host.choose()
    assert "TORPOR_RUNSC_MIRROR" in str(caught.value) and not list(host.cache.glob("artifacts/*"))


@pytest.mark.parametrize("fault", ["absent", "no checksum", "no runsc", "fails", "20241104.0", "20250723.0"])
def test_debians_build_serves_until_the_release_can_be_had(host, fault):
    if fault == "no runsc":
        host.mirror.publish(PINNED, {"README": ""})
    elif fault != "absent":
        tarball = host.publish(PINNED, fault if fault[0] == "2" else None, note=fault)
        if fault == "no checksum":
            tarball.with_suffix(".bz2.sha512").write_text("<html>Sign in to this network</html>")
    chosen, asked = host.choose(), len(host.mirror.asked)
    assert chosen.version == DEBIANS and "CVE-2026-95702" in builds.flaws(chosen.version)
    assert f"passed over gVisor's release {PINNED}" in chosen.remarks[0]
    assert host.choose() == chosen and len(host.mirror.asked) == asked  # a daemon does not wait for it again
    if fault != "fails":
        host.publish(PINNED)
        assert host.choose(Effort.SETUP).version == host.choose().version == PINNED


def test_a_passing_trouble_on_the_host_does_not_bring_in_a_flawed_build(host, monkeypatch):
    host.publish(PINNED)
    test, troubles = host._test, [SetupError("it was killed", code="self_test_failed")]

    def troubled(build):
        if troubles:
            raise troubles.pop()
        return test(build)

    monkeypatch.setattr(host, "_test", troubled)
    assert host.choose().version == PINNED


def test_a_mirror_that_never_answers_is_given_up(host, monkeypatch):
    monkeypatch.setattr(sources, "_FIRST_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("TORPOR_RUNSC_MIRROR", f"http://127.0.0.1:{silent.getsockname()[1]}")
        chosen = host.choose()
    assert chosen.version == DEBIANS and "no answer in 0.2 s" in chosen.remarks[0]


def test_an_upgrade_lasts_and_never_makes_things_worse(host):
    host.publish(PINNED)
    host.choose()
    with refused("download_failed"):
        host.choose(Effort.UPGRADE)
    for note in ("fails", "interrupts"):
        host.publish(LATEST, LATER, note)
        with refused("self_test_failed"):
            host.choose(Effort.UPGRADE)
    host.publish(LATEST, "20260901.0")
    assert host.choose(Effort.UPGRADE).version == host.choose().version == PINNED
    host.publish(LATEST, LATER)
    assert [host.choose(effort).version for effort in (Effort.UPGRADE, Effort.SETUP, Effort.USUAL)] == [
        LATER
    ] * 3


def test_an_earlier_release_stays_while_a_new_pin_cannot_be_had(host, monkeypatch):
    host.publish(PINNED)
    host.choose()
    monkeypatch.setattr(sources, "PINNED", LATER)
    assert host.choose().version == PINNED
    host.publish(LATER)
    assert host.choose(Effort.SETUP).version == LATER


def test_a_fit_build_on_path_is_copied_whole_and_followed(host):
    host.publish(PINNED)
    host.choose()
    host.mirror.asked.clear()
    script(host.bin / "runsc", fake_runsc(builds.FIRST_SOUND))
    script(host.bin / "gvisor-bin/gvisor_sentry", "first")
    before = host.choose()
    script(host.bin / "gvisor-bin/gvisor_sentry", "the second")
    assert (host.choose().artifact.path / "gvisor-bin/gvisor_sentry").read_text() == "the second"
    assert (before.artifact.path / "gvisor-bin/gvisor_sentry").read_text() == "first"
    assert (before.version, host.mirror.asked) == (builds.FIRST_SOUND, [])
    host.publish(LATEST, LATER)
    assert host.choose(Effort.UPGRADE).version == host.choose().version == LATER


@pytest.mark.parametrize(
    ("text", "without_release"),
    [
        (fake_runsc("20260817.0-70-g3c5eee17d"), "20260817.0"),
        (fake_runsc("20250611.0"), DEBIANS),
        (fake_runsc(LATER, flags=["overlay2"]), DEBIANS),
        (fake_runsc(LATER, note="fails"), DEBIANS),
        ("not a program", DEBIANS),
    ],
    ids=["flawed", "bad", "old", "failing", "broken"],
)
def test_any_other_build_on_path_gives_way_to_the_release(host, text, without_release):
    script(host.bin / "runsc", text)
    assert host.choose().version == without_release
    host.publish(PINNED)
    assert host.choose(Effort.SETUP).version == PINNED


def test_the_setting_chooses_and_nothing_takes_its_place(host, monkeypatch, tmp_path):
    host.publish(PINNED)
    own = script(tmp_path / "a folder/gvisor", fake_runsc(LATER))
    for value, version in ((" Debian\r", DEBIANS), (str(own), LATER)):
        monkeypatch.setenv("TORPOR_RUNSC", value)
        assert host.choose(Effort.UPGRADE).version == version
    for text, code in (
        (fake_runsc(LATER, note="fails"), "self_test_failed"),
        (fake_runsc("20241104.0"), "runsc_unfit"),
    ):
        script(own, text)
        with refused(code):
            host.choose()
    for value in ("debain", str(tmp_path / "absent"), str(own.parent)):
        monkeypatch.setenv("TORPOR_RUNSC", value)
        with refused("invalid_setting"):
            host.choose()
    assert host.mirror.asked == []


def test_a_daemon_gets_a_relative_path_as_an_absolute_one():
    assert config.with_absolute_paths({"TORPOR_RUNSC": "./runsc"}) == {"TORPOR_RUNSC": f"{os.getcwd()}/runsc"}
    assert config.with_absolute_paths({"TORPOR_RUNSC": "debian"}) == {"TORPOR_RUNSC": "debian"}


def test_the_bench_runs_on_the_build_that_the_settings_choose(tmp_path, monkeypatch):
    script(tmp_path / "torpor/config.toml", 'runsc = "build/runsc"')
    monkeypatch.delenv("TORPOR_RUNSC")
    for name in ("XDG_CONFIG_HOME", "TORPOR_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with open_bench(1, quick=True):
        assert config.text("runsc") == str(tmp_path / "torpor/build/runsc")


@pytest.mark.parametrize("value", ["mirror.test", "http://mirror.test", "https://a:secret@b", "file:///tmp"])
def test_a_mirror_that_nothing_vouches_for_is_refused(monkeypatch, value):
    monkeypatch.setenv("TORPOR_RUNSC_MIRROR", value)
    with refused("invalid_setting") as caught:
        sources.mirror()
    assert "secret" not in str(caught.value)
