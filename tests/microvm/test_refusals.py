"""What is refused before any machine runs."""

import json
import os

import pytest
from support.waiting import refused

from torpor import durable
from torpor.checkpoints import manifest
from torpor.checkpoints.local import LocalCheckpoints
from torpor.checkpoints.mapped import MappedFiles
from torpor.checkpoints.sealing import Sealer
from torpor.runtime.base import DETAILS
from torpor.runtime.microvm import Microvm, machine
from torpor.toolchain import qemu


@pytest.fixture
def saved(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    made = machine.Machine(accelerator="tcg", cores=1, memory_mb=128)
    (folder / DETAILS).write_text(made.model_dump_json())
    with (folder / "memory").open("wb") as file:
        file.write(b"start")
        file.truncate(made.memory_bytes)
    return folder


def test_without_kvm_emulation_is_not_chosen(tmp_path, monkeypatch):
    monkeypatch.delenv("TORPOR_MICROVM_ACCEL", raising=False)
    monkeypatch.setattr(machine, "KVM", tmp_path / "absent")
    with refused("kvm_unusable") as caught:
        Microvm(tmp_path, tmp_path).variant()
    assert "TORPOR_MICROVM_ACCEL=tcg" in str(caught.value)
    monkeypatch.setenv("TORPOR_MICROVM_ACCEL", " TCG\r")
    assert Microvm(tmp_path, tmp_path).variant() == "tcg"
    monkeypatch.setenv("TORPOR_MICROVM_ACCEL", "auto")
    with refused("invalid_setting"):
        Microvm(tmp_path, tmp_path).variant()


def test_an_old_qemu():
    qemu.refuse_old("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)")
    for said in ("QEMU emulator version 7.2.19 (Debian 1:7.2+dfsg-7)", "QEMU emulator version 9.2.0", ""):
        with refused("qemu_too_old"):
            qemu.refuse_old(said)


def test_a_checkpoint_of_another_runtime_accelerator_or_format(saved):
    assert machine.saved_in(saved, "tcg").memory_mb == 128
    with refused("runtime_mismatch") as caught:
        machine.saved_in(saved, "kvm")
    assert "TORPOR_MICROVM_ACCEL=tcg" in str(caught.value)
    (saved / DETAILS).write_text(
        json.dumps(json.loads((saved / DETAILS).read_text()) | {"version": machine.VERSION + 1})
    )
    with refused("format_too_new"):
        machine.saved_in(saved, "tcg")
    (saved / DETAILS).unlink()
    with refused("runtime_mismatch"):
        machine.saved_in(saved, "tcg")


def test_a_checkpoint_of_a_richer_cpu(saved):
    made = Sealer(saved).finish(runtime="microvm", memory=True, artifacts={}).manifest
    manifest.refuse_other_cpu(made)
    made.cpu_features.append("avx_future")
    with refused("cpu_mismatch"):
        manifest.refuse_other_cpu(made)


def test_flat_memory_is_read_by_a_full_check_and_by_a_restore_only_once_it_was_written_to(saved):
    store = LocalCheckpoints(saved.parent, MappedFiles(saved.parent / "mapped"))
    sealed = Sealer(saved).finish(runtime="microvm", memory=True, artifacts={})
    made, digest = sealed.manifest, sealed.digest
    assert made.size < 1 << 20
    (saved.parent / "dense").write_bytes((saved / "memory").read_bytes())
    assert made.files["memory"].digest == durable.digest(saved.parent / "dense")
    sealed_at = (saved / manifest.NAME).stat().st_mtime_ns
    with (saved / "memory").open("r+b") as file:
        file.write(b"other")
    os.utime(saved / "memory", ns=(sealed_at, sealed_at))
    store.verify_flat("saved", made, to_restore=True)
    with refused("checkpoint_damaged"):
        store.verify("saved", digest)
    os.utime(saved / "memory", ns=(sealed_at, sealed_at + 10**9))
    with refused("checkpoint_damaged"):
        store.verify_flat("saved", made, to_restore=True)


@pytest.mark.slow
def test_the_doctor_boots_a_guest_under_a_deadline_and_warns_of_emulation(home, monkeypatch):
    monkeypatch.setenv("TORPOR_MICROVM_BOOT_TIME", "0.2s")
    done = home.cli("doctor", "--runtime", "microvm", "--json", check=False)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, checks["qemu"]["status"]) == (1, "ok")
    assert "no security boundary" in checks["accelerator"]["detail"]
    assert "no sign of life in 0.2 s" in checks["microvm guest"]["detail"]
