"""A cancellation at each call of a group's start and of its fork leaves nothing."""

import asyncio
import itertools

import anyio
import pytest

from torpor import AsyncGroup, Group, Sandbox
from torpor.integrations import containers
from torpor.sdk.client import Client

FILES = [{"services": {"a": {"image": "base"}}}]


async def cancel_at_each_call(monkeypatch, make):
    """Cancel `make()` as its first call reaches the daemon, then at its second, until it has no more."""
    before, real = {*Group.list(), *Sandbox.list()}, Client.json
    for last in range(20):
        calls = itertools.count()
        with anyio.CancelScope() as scope, monkeypatch.context() as patch:

            async def json(*arguments, calls=calls, last=last, scope=scope, **options):
                if next(calls) != last:
                    return await real(*arguments, **options)
                call = asyncio.ensure_future(real(*arguments, **options))  # which goes on, as in the daemon
                scope.cancel()
                return await asyncio.shield(call)

            patch.setattr(Client, "json", json)
            group = await make()
            with anyio.CancelScope(shield=True):
                patch.undo()
                await group.terminate()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        assert {*Group.list(), *Sandbox.list()} == before, last
        if not scope.cancel_called:
            assert last > 2
            return
    pytest.fail("it makes more calls than this test expects")


async def test_a_start(home, tmp_path, monkeypatch):
    await cancel_at_each_call(
        monkeypatch, lambda: containers.cancelled_once(AsyncGroup.from_compose(tmp_path, files=FILES))
    )


async def test_a_fork(home, tmp_path, monkeypatch):
    async def fork():
        return (await prepared.fork({}))[0]

    async with await AsyncGroup.from_compose(tmp_path, files=FILES) as group:
        prepared = await containers.Prepared.of(group)
        await cancel_at_each_call(monkeypatch, fork)
