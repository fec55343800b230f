"""The manifest that seals a checkpoint: the size and checksum of each of its files."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from hostprep.atomic import replace_file, sync
from hostprep.errors import RefusalError

VERSION = 1
FILE_NAME = "hostprep-manifest.json"
IS_EXTRA = "is_extra"  # in `progress`

_READABLE = re.compile(r".*\.(txt|md|log|csv|tsv|jsonl?|ya?ml|html|png|jpe?g|svg|pdf)", re.IGNORECASE)
_OF_THE_MODEL = re.compile(
    r"latest.*|merges\.txt|(tokenizer|vocab|added_tokens|special_tokens).*"
    r"|.*(state|config|index|hostprep-loop)\.json"
)
_LARGEST_UNTYPED_NOTE = 2**10


@dataclass(frozen=True)
class Fingerprint:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    train_call: int  # the stage's number among those in this folder, from 1
    files: dict[str, Fingerprint]
    ranks: list[int]  # whose files these are: all, unless the nodes share no folder
    save_id: str = ""  # the same on every node, and another for each save of the same step
    loss: float | None = None
    is_finite: bool = True  # whether that step's loss and the weights were
    run_id: str = ""  # empty in one that has yet to be adopted
    job: str = ""
    start_id: str = ""  # of the user's start under which it was saved
    record: dict[str, Any] | None = None  # what shapes the stage
    progress: dict[str, Any] | None = None  # the place in the data, and digests of the weights

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def is_extra(self) -> bool:
        """Whether hostprep has added this save unasked."""
        return bool((self.progress or {}).get(IS_EXTRA))

    def dumps(self) -> bytes:
        return (json.dumps({"version": VERSION, **asdict(self)}, indent=2, sort_keys=True) + "\n").encode()


def joined(parts: list[Manifest]) -> Manifest:
    """The manifest of several nodes' parts in one folder. Of a file that they all have, the first counts."""
    files = {name: file for part in reversed(parts) for name, file in part.files.items()}
    return replace(parts[0], files=files, ranks=sorted({rank for part in parts for rank in part.ranks}))


def list_files(checkpoint: Path) -> dict[str, int]:
    """The size of each file that a manifest would cover, by its path inside the checkpoint."""
    paths = (Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names)
    return {
        str(path.relative_to(checkpoint)): path.stat().st_size for path in paths if FILE_NAME not in path.name
    }


def fingerprint(path: Path, on_block: Callable[[int], None] | None = None) -> Fingerprint:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(4 * 2**20):
            digest.update(block)
            if on_block:
                on_block(len(block))
        return Fingerprint(file.tell(), digest.hexdigest())


def is_note(name: str, size: int) -> bool:
    """A file for people to read. No resume loads it, and the script may go on changing it after the seal."""
    base = name.rpartition("/")[2]
    is_readable = bool(_READABLE.fullmatch(base)) or ("." not in base and size <= _LARGEST_UNTYPED_NOTE)
    return is_readable and not _OF_THE_MODEL.fullmatch(base)


def damage(
    checkpoint: Path, name: str, expected: Fingerprint, on_block: Callable[[int], None] | None = None
) -> str | None:
    if is_note(name, expected.size):
        return None
    try:
        size = (checkpoint / name).stat().st_size
        if size != expected.size:
            return f"{name} has {size} bytes instead of {expected.size}"
        return (
            None if fingerprint(checkpoint / name, on_block) == expected else f"{name} has the wrong checksum"
        )
    except FileNotFoundError:
        return f"{name} is missing"


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    """Seal a checkpoint whose files are already on the disk."""
    for folder, _, _ in os.walk(checkpoint):
        sync(Path(folder))
    sync(checkpoint.parent)
    replace_file(checkpoint / FILE_NAME, manifest.dumps())


def read_manifest(checkpoint: Path) -> Manifest:
    """Raises FileNotFoundError if there is none, and ValueError if it is damaged."""
    return parse_manifest((checkpoint / FILE_NAME).read_bytes(), str(checkpoint / FILE_NAME))


def manifest_if_any(checkpoint: Path) -> Manifest | None:
    try:
        return read_manifest(checkpoint)
    except (FileNotFoundError, ValueError):
        return None


def parse_manifest(text: bytes, path: str) -> Manifest:
    try:
        document = json.loads(text)
        if document["version"] > VERSION:
            raise RefusalError(
                f"{path} has format version {document['version']}, and this hostprep reads up to {VERSION}. "
                "Upgrade hostprep."
            )
        files = {name: Fingerprint(**entry) for name, entry in document["files"].items()}
        if any(name.startswith("/") or ".." in name.split("/") for name in files):
            raise ValueError("it names a file outside the checkpoint")
        ranks = document.get("ranks") or list(range(document["world_size"]))
        known = {field.name: document[field.name] for field in fields(Manifest) if field.name in document}
        known.update(files=files, ranks=ranks)
        return Manifest(**known)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{FILE_NAME} is damaged") from error
