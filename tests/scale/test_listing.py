"""Paging takes one of two ways through the indexes. Both must agree with a plain filter."""

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from torpor.records import listing, migrations, sandboxes
from torpor.records.sandboxes import SandboxRecord, State
from torpor.records.spec import GuestBuild, Spec

BUILD = GuestBuild(runtime="r", program="p", image="i", interpreter="n", agent="a", cores=1, disk_mb=1)
STATES = st.sampled_from([State.RUNNING, State.PAUSED, State.TERMINATED])
LABELS = st.dictionaries(st.sampled_from("ab"), st.sampled_from("xy"))


@pytest.fixture(scope="module")
def engine():
    migrations.upgrade(made := sa.create_engine("sqlite://"))
    return made


@given(
    rows=st.lists(st.tuples(st.sampled_from("pq"), STATES, LABELS), min_size=15, max_size=40),
    states=st.lists(STATES, min_size=1),
    labels=LABELS,
    limit=st.integers(1, 6),
    after=st.integers(0, 8),
    newest_first=st.booleans(),
)
def test_a_page_is_what_a_filter_gives(engine, rows, after, **asked):
    with engine.connect() as connection:  # and so rolled back
        made = [
            sandboxes.insert(
                connection,
                SandboxRecord(f"sb{n}", project, "h", Spec(), BUILD, 0, 0, labels=labels, state=state),
            )
            for n, (project, state, labels) in enumerate(rows)
        ]
        found = listing.page(connection, "p", sandboxes.table.c.number > after, **asked)
    expected = [
        each
        for each in made[:: -1 if asked["newest_first"] else 1]
        if (each.project_id == "p" and each.number > after)
        and (each.state in asked["states"] and asked["labels"].items() <= each.labels.items())
    ]
    assert found == expected[: asked["limit"]]
