"""Changes that flipping bytes seldom comes by: odd words anywhere, and odd values in well-formed JSON."""

import json

WORDS = [
    *(
        b"\0",
        b"..",
        b"/",
        b"../",
        b"%",
        b"\r\n",
        b"-1",
        b"1e999",
        b"nan",
        b"9" * 20,
        b"\xff" * 8,
        b"[" * 2000,
    ),
    *(
        b"\\ud800",
        b"\xed\xa0\x80",
        "İ".encode(),
        "。".encode(),
        "²".encode(),
        b"::ffff:",
        b"xn--",
        b"9" * 5000,
    ),
]
VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    1 << 64,
    1e999,
    "",
    "..",
    "a/../..",
    "\0",
    "\ud800",
    "x" * 300,
    [],
    {},
    [[]],
    {"": 0},
]


def with_word(data, random):
    at = random.randint(0, len(data))
    word = random.choice(WORDS)
    return data[:at] + word + data[at + random.choice((0, 1, len(word))) :]


def with_value(data, random):
    """The input's first line, if that is JSON, with one value or key changed."""
    line, newline, rest = data.partition(b"\n")
    try:
        changed = json.dumps(_changed(json.loads(line), random))
    except (ValueError, RecursionError):
        return None
    return changed.replace("Infinity", "1e999").encode() + newline + rest


def _changed(value, random):
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.9:
            value[key] = _changed(value[key], random)
        elif isinstance(value, dict):
            value[str(random.choice(VALUES))] = value.pop(key)
        else:
            value.append(value[key])
        return value
    return json.loads(json.dumps(random.choice(VALUES)))
