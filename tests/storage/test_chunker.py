from hypothesis import given, settings
from hypothesis import strategies as st
from support.chunk_stores import pages

from torpor.checkpoints.chunks.chunker import MAX_CHUNK, PAGE, cut

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)

runs = st.one_of(
    st.builds(pages, st.integers(0, 5), st.integers(1, 40)),
    st.builds(lambda count: bytes(count * PAGE), st.integers(1, 5)),
    st.builds(lambda seed, count: pages(seed, 1) * count, st.integers(0, 20), st.integers(1, 150)),
)
files = st.builds(
    lambda parts, tail: b"".join(parts) + tail, st.lists(runs, max_size=8), st.binary(max_size=20)
)


def pieces(data, block=1 << 22):
    return [
        piece for batch in cut(data[at : at + block] for at in range(0, len(data), block)) for piece in batch
    ]


def chunks(data, block=1 << 22):
    return [piece for piece in pieces(data, block) if isinstance(piece, bytes)]


@seeded
@given(files, st.integers(1000, 100 * PAGE))
def test_pieces_add_up_to_the_file_however_it_is_read(data, block):
    assert b"".join(bytes(piece) for piece in pieces(data, block)) == data
    assert chunks(data, block) == chunks(data)


@seeded
@given(files)
def test_chunks_are_bounded_whole_pages_and_never_hold_a_zero_page(data):
    found = chunks(data)
    assert all(len(chunk) % PAGE == 0 for chunk in found[:-1])
    for chunk in found:
        assert 0 < len(chunk) <= MAX_CHUNK
        assert all(chunk[at : at + PAGE] != bytes(PAGE) for at in range(0, len(chunk), PAGE))


@seeded
@given(st.integers(0, 1000), st.integers(0, 1000), st.integers(0, 9), st.integers(0, 9))
def test_shifting_pages_changes_only_the_chunks_nearby(seed, place, added, removed):
    before = pages(seed, 1000)
    after = before[: place * PAGE] + pages(-1 - seed - 2000, added) + before[(place + removed) * PAGE :]
    new = set(chunks(after)) - set(chunks(before))
    assert sum(map(len, new)) <= added * PAGE + 2 * MAX_CHUNK
