"""What the core expects of every runtime, tried on real guests."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import secrets
import shutil
import socket
import termios
import time
from pathlib import Path

import pytest
from support.counter import PROGRAM

from torpor import TorporError, config, durable, toolchain, wire
from torpor.core.clock import Clock
from torpor.core.guest import Guest
from torpor.errors import DamagedError
from torpor.runtime import quota
from torpor.runtime.base import Launch, Mount
from torpor.runtime.gvisor import Gvisor
from torpor.runtime.registry import RUNTIMES
from torpor.toolchain.agent import write_agent

CONFIG = {"id": "contract", "generation": 1, "env": {}, "user": "user"}
_EMULATED = [pytest.mark.slow, pytest.mark.timeout(900)]
KINDS = [
    *(
        pytest.param((kind, False), id=kind.name, marks=_EMULATED if kind.name == "microvm" else [])
        for kind in RUNTIMES
    ),
    pytest.param((Gvisor, True), id="gvisor-of-another-release", marks=pytest.mark.slow),
]
# Stands for a later runsc, and insists on the flags that only such a one knows.
LATER_RUNSC = """#!/bin/bash
real=${0%/*}/gvisor-bin/real/runsc
case "$*" in
    --version) echo "runsc version release-20990101.0"; exit ;;
    flags) $real flags; echo "  -restore-spec-validation value"; exit ;;
    "help restore") $real help restore; echo "  -background"; exit ;;
    *--restore-spec-validation=ignore*" restore "*--background*) ;;
    *" restore "*) echo "spec validation failed, or a slow restore" >&2; exit 1 ;;
esac
[ -d "${real%/*}/gvisor-bin" ] || for word; do
    shift
    case $word in --background | --restore-spec-validation=*) ;; *) set -- "$@" "$word" ;; esac
done
exec $real "$@"
"""


class Rig:
    def __init__(self, kind, folder, booted):
        self.kind, self.folder, self.booted, self.guests = kind, folder, booted, []
        self.runtime = kind(folder / "instances", config.cache())
        write_agent(folder / "agent")
        self.launch = Launch(
            program=self.runtime.obtain(None).path,
            image=toolchain.ensure_base(config.cache()).path,
            interpreter=toolchain.ensure_interpreter(config.cache()).path,
            agent=folder / "agent",
            cores=1,
            memory_mb=512,
            disk_mb=256,
        )

    def wrap(self, instance):
        self.guests.append(guest := Guest(instance, Clock()))
        return guest

    async def prepare(self):
        return self.wrap(await self.runtime.prepare(self.launch))

    async def restore(self, folder):
        guest = await self.prepare()
        await guest.instance.restore(folder)
        await guest.greet(CONFIG)
        return guest

    async def start(self):
        """One boot serves all the tests of a runtime."""
        if not self.booted.exists():
            guest = await self.prepare()
            await guest.instance.boot()
            await guest.greet(CONFIG, 600)
            (await self.save(guest, "booted")).rename(self.booted)
            await guest.kill()
        return await self.restore(self.booted)

    async def save(self, guest, name):
        (folder := self.folder / name).mkdir()
        await guest.instance.freeze()
        await guest.instance.save(folder)
        return folder

    def processes(self):
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
                found += [pid] if os.fsencode(self.runtime.folder) in file.read() else []
        return found


@pytest.fixture(scope="module")
def booted_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("booted")


@pytest.fixture(params=KINDS)
async def rig(request, tmp_path, booted_folder, monkeypatch):
    monkeypatch.setenv("TORPOR_MICROVM_ACCEL", os.environ.get("TORPOR_TEST_ACCEL", "tcg"))  # see tests/host
    kind, later = request.param
    made = Rig(kind, tmp_path, booted_folder / kind.name)  # so each way to save meets the other's restore
    if later:
        shutil.copytree(made.launch.program, (later := tmp_path / "later") / "gvisor-bin/real")
        (later / "runsc").write_text(LATER_RUNSC)
        for path in (later, later / "runsc", later / "gvisor-bin"):
            path.chmod(0o755)
        made.launch = dataclasses.replace(made.launch, program=later)
    yield made
    for guest in made.guests:
        await guest.kill()


async def start(guest, command, **spec):
    spec = {"id": os.urandom(4).hex(), "command": command, **spec}
    return (await guest.channel.call("process.start", {"spec": spec}))["id"]


async def read(guest, process, offset=0, lines=None):
    output = b""
    with guest.channel.open("process.output", {"process": process, "offset": offset}) as stream:
        while lines is None or output.count(b"\n") < lines:
            if not (first := await stream.receive(1)):
                break
            kind, _, length = wire.RECORD.unpack(first + await stream.receive_exactly(wire.RECORD.size - 1))
            data = await stream.receive_exactly(length)
            output += data if kind != wire.INFO else b""
    return output.decode()


async def run(guest, command):
    return await read(guest, await start(guest, command))


async def add(guest, process, amount):
    end = (await guest.channel.call("process.get", {"process": process}))["output_end"]
    with guest.channel.open(
        "process.write",
        {"process": process, "bytes": len(line := b"%d\n" % amount), "key": secrets.token_hex()},
    ) as stream:
        await stream.send(line)
        await stream.result()
    count, *who = (await read(guest, process, end, lines=1)).split()
    return int(count), who


async def test_a_guest_has_its_own_size_and_cannot_see_the_host(rig, tmp_path):
    guest = await rig.start()
    assert await run(guest, "python3 -c 'import os; print(os.cpu_count())'") == "1\n"
    said = await run(guest, f"nproc; df -m --output=size / | tail -1; test -e {tmp_path} || echo hidden")
    cores, disk_mb, hidden = said.split()
    assert (cores, hidden) == ("1", "hidden")
    assert 200 <= int(disk_mb) <= 256


async def test_a_frozen_guest_does_nothing_until_thawed(rig):
    guest = await rig.start()
    for _ in range(2):
        await guest.instance.freeze()
    assert guest.instance.frozen
    ping = asyncio.ensure_future(guest.channel.call("ping"))
    assert not (await asyncio.wait([ping], timeout=0.5))[0]
    for _ in range(2):
        await guest.instance.thaw()
    assert not guest.instance.frozen
    assert await ping == {}


async def test_a_save_holds_memory_and_files_and_restores_many_times(rig):
    source = await rig.start()
    counter = await start(source, ["python3", "-c", PROGRAM], keep_stdin=True)
    _, who = await add(source, counter, 5)
    await run(source, "echo saved > note")
    folder = await rig.save(source, "first")
    digest = durable.digest(folder)
    assert source.instance.frozen
    await source.instance.thaw()
    assert await add(source, counter, 1) == (6, who)
    await run(source, "echo later > note")

    one, two = await rig.restore(folder), await rig.restore(folder)
    assert await add(one, counter, 10) == (15, who)
    await run(one, "echo one > note")
    assert await add(two, counter, 20) == (25, who)
    assert await run(two, "cat note") == "saved\n"
    assert durable.digest(folder) == digest

    again = await rig.restore(await rig.save(one, "second"))
    assert await add(again, counter, 1) == (16, who)
    assert await run(again, "cat note") == "one\n"


async def test_each_restore_has_the_right_time_and_its_own_randomness(rig):
    guests = [await rig.start(), await rig.start()]
    await guests[0].instance.freeze()
    await asyncio.sleep(2)
    await guests[0].instance.thaw()
    for guest in guests:
        before = time.time()
        assert before - 0.5 < float(await run(guest, "date +%s.%N")) < time.time() + 0.5
    assert len({await run(guest, "od -An -N16 -tx1 /dev/urandom") for guest in guests}) == 2


async def test_a_failed_save_leaves_the_guest_whole(rig, tmp_path):
    guest = await rig.start()
    await guest.instance.freeze()
    (tmp_path / "file").touch()
    with pytest.raises((TorporError, OSError)):
        await guest.instance.save(tmp_path / "file")
    await guest.instance.thaw()
    assert await run(guest, "echo alive") == "alive\n"


async def test_restoring_nonsense_is_an_error(rig, tmp_path):
    await rig.start()
    (folder := tmp_path / "nonsense").mkdir()
    for path in rig.booted.iterdir():
        (folder / path.name).write_bytes(b"nonsense")
    with pytest.raises(TorporError):
        await rig.restore(folder)


@pytest.mark.parametrize("damaged", [False, True])
async def test_a_guest_runs_only_once_its_checkpoint_is_found_whole(rig, damaged):
    source = await rig.start()
    knock = """
import socket, time
with socket.socket(type=socket.SOCK_DGRAM) as knocker:
    print(flush=True)
    for _ in range(60000):
        knocker.sendto(b"ran", ("192.0.2.1", 53))
        time.sleep(0.01)
"""
    await read(source, await start(source, ["python3", "-c", knock]), lines=1)
    folder, guest, loop = await rig.save(source, "knocking"), await rig.prepare(), asyncio.get_running_loop()
    restoring = asyncio.ensure_future(guest.instance.restore(folder, checked := loop.create_future()))
    heard = asyncio.ensure_future(loop.sock_recv(guest.instance.gateway.dns, 100))
    assert not (await asyncio.wait([restoring, heard], timeout=1))[0]
    if damaged:
        checked.set_exception(DamagedError("it has changed"))
        with pytest.raises(DamagedError):
            await restoring
        assert not (await asyncio.wait([heard], timeout=0.5))[0]
        heard.cancel()
    else:
        checked.set_result(None)
        await restoring
        await guest.greet(CONFIG)
        assert await asyncio.wait_for(heard, 120) == b"ran"


async def test_all_tcp_and_dns_end_at_the_gateway(rig):
    guest, loop = await rig.start(), asyncio.get_running_loop()
    program = (  # an address that is set aside for documentation
        "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'query', ('192.0.2.1', 53));"
        "print(socket.create_connection(('192.0.2.1', 80)).recv(9).decode())"
    )
    process = await start(guest, ["python3", "-c", program])
    connection, _ = await loop.sock_accept(guest.instance.gateway.tcp)
    with connection:
        original = connection.getsockopt(socket.SOL_IP, 80, 16)
        connection.send(b"gateway")
        assert await read(guest, process) == "gateway\n"
    assert (socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])) == ("192.0.2.1", 80)
    assert guest.instance.gateway.dns.recv(100) == b"query"


async def test_usage_follows_the_guest(rig):
    guest = await rig.start()
    before = guest.instance.usage()
    hold = """
import sys, time
kept = b"x" * (128 << 20)
while time.process_time() < 0.6:
    sum(range(99999))
print(flush=True)
sys.stdin.read()
"""
    await read(guest, await start(guest, ["python3", "-c", hold], keep_stdin=True), lines=1)
    after = guest.instance.usage()
    assert after.memory_bytes - before.memory_bytes > 100 << 20
    assert after.cpu_seconds - before.cpu_seconds > 0.03


@pytest.mark.parametrize("frozen", [False, True])
async def test_a_kept_guest_is_adopted_and_the_others_are_cleaned_up(rig, frozen):
    kept, unkept = await rig.start(), await rig.start()
    await run(kept, "echo mine > note")
    kept.instance.keep()
    if frozen:
        await kept.instance.freeze()
    for guest in (kept, unkept):
        guest.channel.detach()
        guest.instance.release()
    for _ in range(600):
        if not any(unkept.instance.id.encode() in cmdline(pid) for pid in rig.processes()):
            break
        await asyncio.sleep(0.05)
    (instance,) = await rig.kind(rig.runtime.folder, config.cache()).adopt()
    assert (instance.id, instance.frozen) == (kept.instance.id, frozen)
    assert os.listdir(rig.runtime.folder) == [instance.id]
    adopted = rig.wrap(instance)
    await instance.thaw()
    await adopted.greet(CONFIG)
    assert await run(adopted, "cat note") == "mine\n"


def cmdline(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()
    return b""


async def test_killing_leaves_no_process_file_or_descriptor(rig):
    await (await rig.start()).kill()
    descriptors = len(os.listdir("/proc/self/fd"))
    guests = [await rig.start(), await rig.prepare()]
    await guests[0].instance.freeze()
    assert rig.processes()
    await asyncio.wait_for(asyncio.gather(*(guest.kill() for guest in guests * 2)), 60)
    assert (rig.processes(), os.listdir(rig.runtime.folder)) == ([], [])
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert guests[0].instance.usage().memory_bytes == 0


async def test_a_death_shows_on_the_channel(rig):
    guest, died = await rig.start(), asyncio.Event()
    guest.on_death = lambda why: died.set()
    for pid in rig.processes():
        if b"torpor-keeper" in cmdline(pid):
            os.kill(int(pid), 9)
    await asyncio.wait_for(died.wait(), 30)
    assert guest.death


async def test_a_call_that_is_made_during_a_save_reaches_the_guest_only_afterwards(rig, monkeypatch):
    """Traffic in the middle of a save can leave gVisor's state inconsistent."""
    guest, calls = await rig.start(), []
    save = guest.instance.save

    def unread():
        return fcntl.ioctl(guest.instance.writer, termios.FIONREAD, bytes(4))

    async def save_with_a_call(folder):
        before = unread()
        calls.append(guest.channel.open("ping"))
        assert unread() == before
        await save(folder)

    monkeypatch.setattr(guest.instance, "save", save_with_a_call)
    (folder := rig.folder / "saved").mkdir()
    await guest.save(folder)
    await asyncio.wait_for(calls[0].result(), 120)
    await rig.restore(folder)


@pytest.mark.parametrize("rig", [(Gvisor, False), (Gvisor, True)], ids=["direct", "commands"], indirect=True)
async def test_only_writes_to_a_volume_are_supervised(rig):
    (volume := rig.folder / "volume").mkdir()
    volume.chmod(0o777)
    quota.set_limit(ledger := rig.folder / "ledger", 16 << 20)
    rig.launch = dataclasses.replace(rig.launch, mounts=(Mount("v", volume, True, ledger),))

    async def check(guest):
        keeper = guest.instance._enclosure.keeper
        children = Path(f"/proc/{keeper}/task/{keeper}/children").read_text().split()
        named = {Path(f"/proc/{pid}/cmdline").read_bytes(): Path(f"/proc/{pid}") for pid in children}
        (supervisor,) = [each for name, each in named.items() if b"launcher.py" in name]

        async def wakings(command):
            before = switches()
            await run(guest, command)
            return switches() - before

        def switches():
            lines = (supervisor / "status").read_text().splitlines()
            return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

        write = "dd if=/dev/zero bs=4k count=3000 of="
        assert await wakings(f"{write}/tmp/f") < 1000 < await wakings(f"{write}/.torpor/volumes/v/f")
        assert "No space left" in await run(guest, f"{write}/.torpor/volumes/v/more")
        runsc = [each for name, each in named.items() if name.startswith(b"runsc-")]
        unchecked = [os.readlink(each / f"fd/{number}") for each in runsc for number in range(3, 16)]
        assert len(runsc) == 2 and "/dev/null" in unchecked
        assert not [target for target in unchecked if "/.torpor/volumes/" in target]
        await run(guest, "rm /.torpor/volumes/v/*")

    guest = await rig.prepare()
    await guest.instance.boot()
    await guest.greet(CONFIG, 600)
    await check(guest)
    saved = await rig.save(guest, "saved")
    await guest.kill()
    await check(await rig.restore(saved))
