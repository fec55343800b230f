"""Text files as editors save them: with a byte-order mark, as UTF-16, with Windows line ends."""

import difflib
import io
import json
from pathlib import Path

from hostprep.errors import InputError

MOST_BYTES = 4 * 2**20


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(most_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist", suggest_file(path)) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes // 2**20} MiB", "Is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"{path}:{line}: this is not {error.encoding.upper()} text"
        raise InputError(problem, "Save the file as UTF-8.") from None


def did_you_mean(typed: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(typed, choices, n=1, cutoff=0.7) or [typed.lower()]
    return f"Did you mean {close[0]!r}?" if close[0] in choices else ""


def suggest_file(missing: Path) -> str:
    try:
        siblings = [path.name for path in missing.parent.iterdir()]
    except OSError:
        return f"There is no folder {missing.parent}."
    return did_you_mean(missing.name, siblings) or f"It was looked for in {missing.parent.resolve()}."
