"""Explains a TOML error in the settings file: the line, with any secret hidden, and its likely cause."""

from __future__ import annotations

import re

_SHOWN = 120
# A name in one letter case, and then `=`, or what people write in its place.
_NAME = r"""["']?(?:[A-Z]?[a-z_. -]{1,40}|[A-Z_. -]{1,40}|[A-Za-z]{1,12}(?:[_-][A-Za-z]{1,12}){1,4})["']?"""
_NAME = rf"(?![\w ]*_\w+ +[\w-]){_NAME}"  # after a name with an underscore, the next word is its value
_ASSIGNMENT = re.compile(rf"(\W{{0,4}}(?:export )?{_NAME}\s*(?:=(?!=|$)|:\s)|[A-Za-z]+_[A-Za-z_]+\s)(.*)")
_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|cred|login|url|proxy|mirror|hook", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"@|://|[A-Za-z0-9+]{16}")

# The first that is found in the line is the cause.
_CAUSES = (
    (r"^(export|set)\s", "this is TOML and no shell script, so leave out the first word"),
    (r"^(;|//|--)", "a comment begins with #"),
    (r"^```", "this is left over from Markdown; remove it"),
    (r"^\[", "write each setting as name = value, under no [heading]"),
    (r"^[^#]*[\u2018-\u201f\u00ab\u00bb]", 'use straight quotes ("), not curly ones'),
    (r"[^\S \t]|[\u200b\ufeff\0-\x08\x0e-\x1f\x7f]", "it holds an invisible character; type the line again"),
    (r"^[\w.-]+\s*:\s", "write = after the name, not a colon"),
    (r"^[^=]*$|^=", "write name = value, or begin a comment with #"),
    (r"^[\w-]+( +[\w-]+)+\s*=", "a name has underscores, not spaces"),
    (r"^[^=]*=\s*(#.*)?$", "the value is missing; give one, or remove the line"),
    (r'^[^=]*=\s*"[^"]*\\[^"]', "a backslash is special between double quotes; use single quotes"),
    (r"""^[^=]*=\s*("[^"]*|'[^']*)$""", "the closing quote is missing"),
    (r"^[^=]*=\s*\[", 'write a list as ["a", "b"]'),
    (r"(?i)^[^=]*=\s*(true|false|yes|no|on)\s*(#.*)?$", "write true or false, in lower case"),
    (r"^[^=]*=\s*\d+,\d+\s*(#.*)?$", "a number has no comma; write 1000, or 0.5"),
    (r"""^[^=]*=\s*(["'].*["']|\d+)\s*[,;]""", "nothing but a # comment may follow the value"),
    (r"""^[^=]*=\s*[^\s"']""", 'text, a size and a duration need quotes, as in "512M"'),
)


def explain(text: str, error: ValueError) -> str:
    """Explain tomllib's `error` about `text`."""
    lines = re.split(r"\r?\n", text.rstrip())
    # Before Python 3.14, tomllib gives the reason and the line only in the error's text.
    found = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", str(error), re.DOTALL)
    if found is None:
        return str(error)
    reason, number = found[1], min(int(found[2] or len(lines)), len(lines))
    if "Unclosed array" in reason or not found[2]:  # it is noticed only further on
        number = _last_opened(lines[:number]) or number
    line = lines[number - 1].strip(" \t")[: 8 * _SHOWN]
    if reason.startswith("Cannot overwrite"):
        cause = "this is set twice; remove one"
    else:
        cause = next(
            (cause for pattern, cause in _CAUSES if re.search(pattern, line)), "it is not valid TOML"
        )
    return f"line {number}, `{_quoted(line)}`: {cause}"


def _last_opened(lines: list[str]) -> int | None:
    """The number of the last line whose value begins a list or a text, and does not end it."""
    opens = re.compile(r"""[^=#]*=\s*(\[[^]]*|'[^']*|("{3}|'{3})(?!.*\2).*)""")
    return max((number for number, line in enumerate(lines, 1) if opens.fullmatch(line)), default=None)


def _quoted(line: str) -> str:
    """Quote a line with its value masked, unless its name is harmless: it may be any part of a secret."""
    assignment = _ASSIGNMENT.fullmatch(line)
    name, value = assignment.groups() if assignment else ("", line)
    harmless = assignment or re.fullmatch(r"\[+[\w. -]*\]*|```(toml)?", line)
    if not harmless or _SECRET_NAME.search(line) or _SECRET_VALUE.search(value):
        value = re.sub(r"""[^\s"'\u2018-\u201f]+""", "***", value)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name + value)
    return shown if len(shown) <= _SHOWN else f"{shown[:_SHOWN]}..."
