"""No resting sandbox leaves memory for a request that is then refused."""

from support.damage import flip, own_pack
from support.in_process import create, own_host, reaches, run
from support.waiting import refused

from torpor.core.lifecycle import branching, resting
from torpor.features.limits import admission
from torpor.features.limits.feature import Limits
from torpor.features.limits.quotas import Quotas
from torpor.features.volumes import store
from torpor.records.sandboxes import Tier
from torpor.units import MIB


async def test_a_refused_request_evicts_nobody(shared_home, monkeypatch):
    async with own_host(shared_home, TORPOR_MEMORY_TIER_TIME="1h") as (_, host):
        monkeypatch.setattr(host.use(Limits), "_pressure", None)  # which evicts with nobody asking
        await store.create(host, "default", "data")
        running, damaged, bystander = [await create(host) for _ in range(3)]
        damaged = await resting.pause(host, damaged.id, tier=Tier.DISK)
        flip(own_pack(host.checkpoints.folder(damaged.checkpoint_id)))
        ballast = "import os, signal; held = b'x' * (48 << 20); os.fork() or signal.pause()"
        await run(
            host, bystander, f'python3 -c "{ballast}" &> /dev/null'
        )  # so it could make way for two forks
        await resting.pause(host, bystander.id)

        def is_in_memory():
            return any(slot.id == bystander.id for slot, _ in host.slots.living())

        def leave_free(size):
            monkeypatch.setattr(
                host.use(Limits).admission, "free", lambda: size if is_in_memory() else 1 << 40
            )

        async def set_quota(count):
            await host.records.write(lambda c: host.use(Quotas).set(c, "default", {"running": count}))

        async def assert_refused(code, call):
            with refused(code):
                await call
            assert is_in_memory(), code

        leave_free(admission.FRESH_GUEST - MIB)
        writable = {"/data": "data"}
        await assert_refused("recover_with_writable_volume", create(host, recover=True, volumes=writable))
        await assert_refused("invalid_volume", create(host, volumes={"/etc/passwd/data": "data"}))
        await assert_refused("checkpoint_damaged", resting.resume(host, damaged.id))
        await assert_refused("host_full", branching.fork(host, running.id, count=50))
        await set_quota(1)
        await assert_refused("quota_exceeded", create(host))
        await set_quota(2)
        await assert_refused("quota_exceeded", branching.fork(host, running.id, count=2))
        leave_free(-1024 * MIB)
        await assert_refused("host_full", create(host))

        leave_free(admission.FRESH_GUEST - MIB)
        await create(host)
        assert not is_in_memory()

        await set_quota(None)
        await resting.resume(host, bystander.id)
        await resting.pause(host, bystander.id)

        def free():
            size = admission.FRESH_GUEST - MIB
            return -MIB if any(slot.record.spec.volumes for slot, _ in host.slots.living()) else size

        monkeypatch.setattr(host.use(Limits).admission, "free", free)
        await create(host, volumes=writable)  # which starts on the reserve, and makes room afterwards
        await reaches(host, bystander, tier=Tier.DISK)
