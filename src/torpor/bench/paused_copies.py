"""Makes thousands of paused sandboxes, without the 15 MiB and the restore that each takes through the SDK.

Each copy is what a fork and a pause leave behind: a row with its labels, events and intervals, and a
checkpoint with a row and a folder of its own. Only the files in that folder are shared, as hard links.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from torpor import config
from torpor.core.clock import Clock
from torpor.core.host import Host
from torpor.core.ids import new_id
from torpor.core.lifecycle import commits
from torpor.core.meter import Sample
from torpor.features import registry
from torpor.records import checkpoints, sandboxes
from torpor.records.sandboxes import State


async def copy_paused(home: Path, originals: Sequence[str], labels: Sequence[dict[str, str]]) -> list[str]:
    """One new sandbox for each set of labels, from the originals in turn. No daemon may be running."""
    host = Host(home, config.cache(), registry.SINGLE_HOST, Clock())

    def write(connection: sa.Connection) -> list[str]:
        return [_copy(host, connection, originals[n % len(originals)], each) for n, each in enumerate(labels)]

    try:
        return await host.records.write(write)
    finally:
        host.records.close()


def _copy(host: Host, connection: sa.Connection, original_id: str, labels: dict[str, str]) -> str:
    original = sandboxes.get(connection, original_id)
    saved = original and checkpoints.get(connection, original.checkpoint_id or "")
    assert original and saved and original.instance_id is None
    record = dataclasses.replace(original, id=new_id("sb"), checkpoint_id=new_id("cp"), labels=labels)
    own = dataclasses.replace(saved, id=record.checkpoint_id or "", sandbox_id=record.id)
    host.checkpoints.duplicate(saved.id, own.id)
    commits.add_checkpoint(host, connection, own)
    sandboxes.insert(connection, record)
    for state, event in ((State.RUNNING, "created"), (State.PAUSED, "paused")):
        host.meter.advance(connection, record.id, Sample(None), host.clock.steady(), close=True)
        host.meter.begin(connection, dataclasses.replace(record, state=state), None, host.clock.steady())
        host.events.add(connection, record.project_id, record.id, event, {})
    return record.id
