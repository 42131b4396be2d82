"""Finding a value in a stream, however it is written and wherever the stream is split."""

import base64
import html
import itertools
import json
import tracemalloc
import zlib
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.waiting import refused

from torpor.features.secrets import header_rules
from torpor.network import credentials
from torpor.network.credentials import Credential
from torpor.network.redaction.compression import Decompressor
from torpor.network.redaction.patterns import patterns_for
from torpor.network.redaction.redactor import Redactor

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

ENCODERS = [
    str,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", r"\/"),  # PHP
    lambda text: json.dumps(text)[1:-1].replace("+", r"\u002B").replace("&", r"\u0026"),  # .NET and Go
    lambda text: json.dumps(text.encode().decode("latin-1"))[1:-1],
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    html.escape,
]
values = st.text("ab5 -_/+=%&\\\"'<é😀", min_size=8, max_size=40).map(lambda text: f"k{text}z")
fillers = st.text("ab5 \n%\\k{", max_size=30).map(str.encode)
cuts = st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1, max_size=10)


def in_pieces(redactor, text, cuts):
    """Each cut is a length, and whether the server then goes quiet."""
    output, sizes = b"", itertools.cycle(cuts)
    while text:
        size, quiet = next(sizes)
        output += redactor.feed(text[:size]) + (redactor.release() if quiet else b"")
        text = text[size:]
    return output + redactor.finish()


@seeded
@given(values, st.lists(st.tuples(fillers, st.sampled_from(ENCODERS)), max_size=4), fillers, cuts)
def test_every_spelling_is_replaced_at_every_split_and_nothing_else_changes(value, echoes, end, cuts):
    patterns = patterns_for(value.encode(), b"HELD")
    text = b"".join(filler + encode(value).encode() for filler, encode in echoes) + end
    assert in_pieces(Redactor(patterns), text, cuts) == b"".join(each + b"HELD" for each, _ in echoes) + end
    fitted = b"".join(each + b"HELD".ljust(len(encode(value).encode()), b"_") for each, encode in echoes)
    assert in_pieces(Redactor(patterns, same_length=True), text, cuts) == fitted + end


@seeded
@given(values, fillers, fillers, st.sampled_from([b"+/", b"-_"]), st.sampled_from(ENCODERS), cuts)
def test_a_value_inside_base64_is_replaced(value, before, after, alphabet, encode, cuts):
    text = encode(base64.b64encode(before + value.encode() + after, alphabet).decode()).encode()
    output = in_pieces(Redactor(patterns_for(value.encode(), b"#")), text, cuts)
    digits = base64.b64encode(before + value.encode() + after, alphabet).decode()
    first, end = -(-len(before) * 4 // 3), -(-len(before + value.encode()) * 4 // 3)
    assert output.decode() == f"{encode(digits[:first])}#{encode(digits[end:])}"


@seeded
@given(st.binary(max_size=3000), st.sampled_from([31, 15, -15]), st.integers(1, 3), st.integers(1, 50))
def test_decompression_is_the_same_at_every_split(content, window, members, size):
    packed, decompressor = zlib.compress(content, wbits=window) * members, Decompressor()
    pieces = [packed[at : at + size] for at in range(0, len(packed), size)]
    assert b"".join(out for piece in [*pieces, b""] for out in decompressor.feed(piece)) == content * members


def test_a_bomb_is_never_held_whole():
    packed = zlib.compress(bytes(64 << 20), wbits=31)
    tracemalloc.start()
    try:
        assert sum(map(len, Decompressor().feed(packed))) == 64 << 20
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_where_a_piece_ends_does_not_tell_a_right_guess_from_a_wrong_one():
    patterns = patterns_for(b"secret-value", b"HELD")
    assert [Redactor(patterns).feed(b"you said " + guess) for guess in (b"sec", b"sex")] == [b"you said "] * 2


def test_a_value_that_repeats_itself_cannot_take_quadratic_time():
    with refused("upstream_unreadable"):
        Redactor(patterns_for(b"a-" * 4000 + b"b", b"HELD")).finish(b"a-" * 20_000 + b"!b")


@pytest.mark.parametrize(
    ("value", "more", "echo", "expected"),
    [
        (b"Token abcdefgh", {}, b"Token abcdefgh, abcdefgh", b"HELD, HELD"),
        (b"Basic bWU6cGFzc3dvcmQx", {}, b"Basic bWU6cGFzc3dvcmQx me:password1", b"Basic HELD me:HELD"),
        (b"short", {}, b"a short Bearer short", b"a short HELD"),
        (b"short", {"basic_user": b"git"}, b"Basic Z2l0OnNob3J0", b"Basic HELD"),
    ],
)
def test_whatever_gives_the_value_away_is_replaced(value, more, echo, expected):
    patterns = credentials.patterns([Credential((), b"Authorization", b"HELD", value, **more)])
    assert Redactor(patterns).finish(echo) == expected


def test_header_rules_hide_their_secrets_and_tokens_but_not_ordinary_text():
    literals = {"X-Api-Key": "literal-token", "X-Odd": "0123456789" * 2, "X-Version": "2023-06-01"}
    rules = {"api.test": literals | {"X-Who": "id=${e2b.secrets.a};v=1"}}
    patterns = credentials.patterns(header_rules.credentials(rules, lambda name, host: "quoted-value"))
    echo = " ".join(["quoted-value", *literals.values()]).encode()
    assert Redactor(patterns).finish(echo) == b"[hidden] [hidden] [hidden] 2023-06-01"
