"""Proves that all nodes see one `copy_to`: the first leaves a token there, and the others look for it."""

import tempfile
import time
import uuid
from pathlib import Path

from hostprep.runtime.checkpoints.disks import Disks
from hostprep.runtime.checkpoints.remotes import Remote

_PREFIX = ".hostprep-token-"
_FILE = "token"
# NFS and the mounts of buckets cache a folder's names, for up to a minute by default.
_PATIENCE_SECONDS = {"local": 0, "remote": 10, "cached": 75}
_CACHING = ("fuse", "nfs", "cifs", "smb", "9p", "virtiofs")


def leave_token(remote: Remote, scratch: str) -> str:
    token = uuid.uuid4().hex
    with tempfile.TemporaryDirectory(dir=scratch, prefix="token-") as folder:
        Path(folder, _FILE).write_text(token)
        remote.upload(Path(folder), [_FILE], _PREFIX + token)
    return token


def remove_tokens(remote: Remote) -> None:
    for name in remote.folders(""):
        if name.startswith(_PREFIX):
            remote.delete(name)


def sees_token(remote: Remote, token: str, folder: Path | None) -> bool | None:
    """None on a FUSE mount that has not shown it: those may take any time."""
    backing = folder and Disks().backing(folder)
    fstype = backing.mount.fstype if backing else ""
    kind = "remote" if folder is None else "cached" if fstype.startswith(_CACHING) else "local"
    deadline = time.monotonic() + _PATIENCE_SECONDS[kind]
    # Listing a folder also makes NFS forget that a name was not in it.
    while _PREFIX + token not in remote.folders(""):
        if time.monotonic() >= deadline:
            return None if fstype.partition(".")[0] == "fuse" else False
        time.sleep(1)
    return True
