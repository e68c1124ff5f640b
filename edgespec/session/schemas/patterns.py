"""JSON Schema's patterns, which are JavaScript's: loosened for llguidance, and translated for the `regex` package."""

import re

# An escape, a class, the opening of a look-around, a count, or any other character.
_TOKEN = re.compile(
    r"\\(?:[pPu]\{[^{}]*\}|k<\w+>|.)|\[(?:\\.|[^\\\]])*+\]|\(\?<?[=!]|\{\d{1,20}(?:,\d*)?\}|.", re.DOTALL
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ASCII_ESCAPES = (r"\d", r"\D", r"\w", r"\W", r"\b", r"\B")
_TRANSLATIONS = {"$": r"\Z", "[^]": "(?s:.)", "[]": "(?!)"} | {escape: f"(?a:{escape})" for escape in _ASCII_ESCAPES}
_IN_CLASS = {r"\d": "0-9", r"\w": "_0-9A-Za-z", "[": r"\["}


def without_assertions(pattern: str) -> str:
    """The pattern less its look-around and word boundaries, which matches all that it did, and more."""
    kept, depth, dropped = [], 0, False
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += token.startswith("(") - (token == ")")
            dropped = True
        elif token in (r"\b", r"\B"):
            dropped = True
        elif not (dropped and token[0] in "?*+{"):  # a count goes with what it counts
            kept.append(token)
            dropped = False
    return "".join(kept)


def in_python_syntax(pattern: str) -> str:
    r"""In JavaScript, `\d` and `\w` are ASCII, and `$` does not match before a last line end."""
    return "".join(map(_translated, _TOKEN.findall(pattern)))


def unrolled_size(pattern: str) -> int:
    """About how many parts the `regex` package makes of a pattern, as it writes out each least count in full."""
    groups, last = [0], 0
    for token in _TOKEN.findall(pattern):
        if token.startswith("("):
            groups.append(0)
            continue
        if token == ")" and len(groups) > 1:
            last = groups.pop()
        elif count := re.match(r"\{(\d+)", token):
            last *= int(count[1])
        else:
            last = 1
        groups[-1] += last
    return sum(groups)


def _translated(token: str) -> str:
    if token in _TRANSLATIONS:
        return _TRANSLATIONS[token]
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith(r"\u{"):
        return rf"\U{token[3:-1]:0>8}"
    if token.startswith("["):
        return "[" + "".join(map(_translated_in_class, re.findall(r"\\u\{\w+\}|\\?.", token[1:], re.DOTALL)))
    return token


def _translated_in_class(token: str) -> str:
    return _translated(token) if token.startswith(r"\u{") else _IN_CLASS.get(token, token)
