"""The manifest that seals a checkpoint: the size and checksum of each of its files."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from .files import replace_file, sync

VERSION = 1
FILE_NAME = "hostprep-manifest.json"


class RefusalError(Exception):
    """Training must not go on, and a restart would not help. The message says what will."""


@dataclass(frozen=True)
class Fingerprint:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    train_call: int  # 1 for the script's first train() in this folder
    files: dict[str, Fingerprint]


def list_files(checkpoint: Path) -> dict[str, int]:
    """The size of each file that a manifest would cover, by its path inside the checkpoint."""
    paths = (Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names)
    return {
        str(path.relative_to(checkpoint)): path.stat().st_size for path in paths if FILE_NAME not in path.name
    }


def fingerprint(path: Path) -> Fingerprint:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(4 * 2**20):
            digest.update(block)
        return Fingerprint(file.tell(), digest.hexdigest())


def damage(checkpoint: Path, name: str, expected: Fingerprint) -> str | None:
    try:
        size = (checkpoint / name).stat().st_size
        if size != expected.size:
            return f"{name} has {size} bytes instead of {expected.size}"
        return None if fingerprint(checkpoint / name) == expected else f"{name} has the wrong checksum"
    except FileNotFoundError:
        return f"{name} is missing"


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    """Seal a checkpoint whose files are already on the disk."""
    for folder, _, _ in os.walk(checkpoint):
        sync(Path(folder))
    sync(checkpoint.parent)
    text = json.dumps({"version": VERSION, **asdict(manifest)}, indent=2, sort_keys=True) + "\n"
    replace_file(checkpoint / FILE_NAME, text.encode())


def read_manifest(checkpoint: Path) -> Manifest:
    """Raises FileNotFoundError if there is none, and ValueError if it is damaged."""
    path = checkpoint / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise RefusalError(
                f"{path} has format version {document['version']}, and this hostprep reads up to {VERSION}. "
                "Upgrade hostprep."
            )
        files = {name: Fingerprint(**entry) for name, entry in document["files"].items()}
        return Manifest(document["step"], document["world_size"], document["train_call"], files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{FILE_NAME} is damaged") from error
