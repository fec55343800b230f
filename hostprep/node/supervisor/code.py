"""Unpacks a job's code into its working folder, which also holds files that the job wrote."""

import contextlib
import json
import os
import tarfile
from pathlib import Path, PurePosixPath

from hostprep.errors import HostprepError
from hostprep.node.formats import parse_versioned
from hostprep.training.files import replace_file
from hostprep.training.manifest import fingerprint

_VERSION = 1
_REMEDY = "Deploy the job again."


def unpack(archive: Path, workdir: Path, record: Path) -> None:
    """`record` lists the files of the last deployment; no others are ever removed."""
    digest = fingerprint(archive).sha256
    last = parse_versioned(record.read_bytes(), str(record), _VERSION) if record.exists() else {}
    deployed: set[str] = set(last.get("files", []))
    if last.get("sha256") == digest and all(os.path.lexists(workdir / name) for name in deployed):
        return
    try:
        with tarfile.open(archive) as tar:
            members = _checked_members(tar, archive)
            # Recorded first, so that whatever an interrupted unpacking leaves is cleaned up later.
            _write_record(record, None, deployed | set(members))
            for name in deployed - set(members):
                _remove(workdir, name)
            for name, member in members.items():
                _extract(tar, member, workdir / name)
    except (tarfile.TarError, EOFError) as error:
        raise HostprepError(f"{archive} is damaged: {error}", _REMEDY) from error
    _write_record(record, digest, set(members))


def _checked_members(tar: tarfile.TarFile, archive: Path) -> dict[str, tarfile.TarInfo]:
    members = {str(PurePosixPath(member.name)): member for member in tar if not member.isdir()}
    for name, member in members.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or any(str(parent) in members for parent in path.parents):
            raise HostprepError(f"{archive} holds {name}, which would land outside the job's folder", _REMEDY)
        if not (member.isfile() or member.islnk() or member.issym()):
            raise HostprepError(f"{archive} holds {name}, which is neither a file nor a link", _REMEDY)
    return members


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if member.issym():
        target.unlink(missing_ok=True)
        target.symlink_to(member.linkname)
    elif content := tar.extractfile(member):
        replace_file(target, content.read(), mode=0o755 if member.mode & 0o100 else 0o644)


def _remove(workdir: Path, name: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        (workdir / name).unlink()
    with contextlib.suppress(OSError):  # ends at the first folder that is not empty
        for parent in list(Path(name).parents)[:-1]:
            (workdir / parent).rmdir()


def _write_record(record: Path, digest: str | None, files: set[str]) -> None:
    replace_file(record, json.dumps({"version": _VERSION, "sha256": digest, "files": sorted(files)}).encode())
