"""Hides secrets in text, as they are and as programs quote them.

Escaping and URL-encoding leave letters and digits alone and respell the rest, and no two libraries agree on
which. So each other character of a secret may come in any of its spellings.
"""

import html
import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from urllib.parse import quote_from_bytes

_MASK = "***"
# Such as a repr in JSON in a URL.
_MOST_LAYERS = 3
_SHORTEST_LINE = 8
_PIECES_SEARCHED = 4
_PIECE = re.compile(r"[A-Za-z0-9]+|(.)\1*", re.DOTALL)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _each_sign(respell: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: re.sub(r"[^A-Za-z0-9]", lambda found: respell(found[0]), text)


def _each_byte(form: str) -> Callable[[str], str]:
    return _each_sign(lambda sign: "".join(form % byte for byte in _bytes(sign)))


def _each_code_unit(form: str) -> Callable[[str], str]:
    def respell(sign: str) -> str:
        units = sign.encode("utf-16-be", "surrogatepass")
        return "".join(form % int.from_bytes(units[at : at + 2], "big") for at in range(0, len(units), 2))

    return _each_sign(respell)


# What any layer may do to the text of the one within.
_LAYERS: list[Callable[[str], str]] = [
    _each_sign(lambda sign: repr(sign)[1:-1]),
    _each_sign(lambda sign: "\\'" if sign == "'" else repr(sign)[1:-1]),
    lambda text: json.dumps(text)[1:-1],
    lambda text: quote_from_bytes(_bytes(text), safe=""),
    lambda text: re.sub("%..", lambda found: found[0].lower(), quote_from_bytes(_bytes(text), safe="")),
    lambda text: text.replace("'", "'\"'\"'"),  # shlex
    lambda text: text.replace("'", "'\\''"),  # set -x
    html.escape,
]
# What only happens to a character of the secret itself.
_FIRST_LAYERS: list[Callable[[str], str]] = [
    lambda sign: ascii(sign)[1:-1],
    lambda sign: repr(_bytes(sign))[2:-1],
    lambda sign: _bytes(sign).decode(errors="replace"),
    lambda sign: f"\\{sign}",  # printf %q, re.escape, PHP's JSON
    lambda sign: sign * 2 if sign in "'\"$%" else sign,  # SQL, YAML, CSV, make
    lambda sign: {" ": "+", "\n": "\r\n", "'": "&apos;"}.get(sign, sign),
    lambda sign: f"&#{ord(sign)};",
    *map(_each_byte, ("%%%02X", "%%%02x", "\\x%02x", "\\x%02X", "\\%03o")),
    *map(_each_code_unit, ("\\u%04x", "\\u%04X")),
]


def usual_spellings(value: str) -> set[str]:
    """Few enough for a plain search through large files."""
    return {value, *(layer(value) for layer in _LAYERS)}


@cache
def _spellings(sign: str) -> frozenset[str]:
    found = {sign, *(layer(sign) for layer in (*_FIRST_LAYERS, *_LAYERS))}
    for _ in range(_MOST_LAYERS - 1):
        found |= {layer(spelling) for spelling in found for layer in _LAYERS}
    return frozenset(found)


def _longest(pieces: list[frozenset[str]]) -> int:
    return sum(max(map(len, piece)) for piece in pieces)


class _Secret:
    def __init__(self, value: str) -> None:
        self._pieces: list[frozenset[str]] = []
        self._anchor = ""  # is in every form of it
        for piece in _PIECE.finditer(value):
            if piece[1] is None:
                self._pieces.append(frozenset([piece[0]]))
                self._anchor = max(self._anchor, piece[0], key=len)
            else:
                self._pieces.append(frozenset(each * len(piece[0]) for each in _spellings(piece[1])))
        head = self._pieces[:_PIECES_SEARCHED]
        self._longest, self._longest_head = _longest(self._pieces), _longest(head)
        self._initials = re.compile("|".join({re.escape(each[0]) for each in head[0]}))
        self._head = re.compile("".join(f"(?:{'|'.join(map(re.escape, piece))})" for piece in head))

    def possible_starts(self, text: str) -> set[int]:
        """Of a whole one, or of one that the end of the text cuts off."""
        starts = {each.start() for each in self._initials.finditer(text, len(text) - self._longest_head)}
        # A plain search is many times faster than the pattern, and nearly always finds nothing.
        found = self._head.search(text, 0 if self._anchor in text else len(text) - self._longest)
        while found:
            starts.add(found.start())
            found = self._head.search(text, found.start() + 1)
        return starts

    def follow(self, text: str, start: int) -> tuple[int, bool]:
        """Where its longest form from `start` ends, or 0, and whether more text could make a longer one."""
        places, is_cut_off = {start}, False
        for piece in self._pieces:
            for rest in (text[at:] for at in places if len(text) - at < self._longest):
                is_cut_off |= any(each != rest and each.startswith(rest) for each in piece)
            places = {at + len(each) for at in places for each in piece if text.startswith(each, at)}
            if not places:
                break
        return max(places, default=0), is_cut_off


_secret = cache(_Secret)


class Masker:
    """Masks secrets in a stream, wherever its chunks happen to be cut."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {secret for secret in secrets if secret.strip()}
        # A logger may put its prefix before each line of a key.
        lines = {line.strip() for value in values for line in value.splitlines()}
        values |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        self._secrets = [_secret(value) for value in values]
        self._held = ""

    def feed(self, chunk: str, *, last: bool = False) -> str:
        text = self._held + chunk
        suspects: dict[int, list[_Secret]] = {}
        for secret in self._secrets:
            for start in secret.possible_starts(text):
                suspects.setdefault(start, []).append(secret)
        shown, position, held_from = [], 0, len(text)
        for start in sorted(suspects):
            if start < position:
                continue
            ends, cut_off = zip(*(secret.follow(text, start) for secret in suspects[start]), strict=True)
            if any(cut_off) and not last:
                held_from = start
                break
            if any(ends):
                shown += [text[position:start], _MASK]
                position = max(ends)
        self._held = text[held_from:]
        return "".join(shown) + text[position:held_from]
