"""Writing files so that a kill or a power cut leaves the old content or the new, never a part."""

import os
from pathlib import Path


def replace_file(path: Path, content: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    with open(temporary, "wb") as file:
        file.write(content)
        file.flush()
        # Object-store and SMB mounts may refuse a chmod, so only ask for one that changes something.
        if mode & ~os.fstat(file.fileno()).st_mode:
            os.fchmod(file.fileno(), mode)
        if durable:
            os.fsync(file.fileno())
    temporary.replace(path)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
