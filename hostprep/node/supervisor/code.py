"""Unpacks a job's code into its working folder, which also holds files that the job wrote."""

import contextlib
import hashlib
import itertools
import json
import os
import stat
import tarfile
from pathlib import Path, PurePosixPath

from hostprep.atomic import replace_file
from hostprep.errors import HostprepError
from hostprep.node.supervisor.output import say
from hostprep.protocol.formats import parse_versioned
from hostprep.protocol.manifest import fingerprint

_VERSION = 1
_REMEDY = "Deploy the job again."


def unpack(archive: Path, workdir: Path, listing: Path) -> None:
    """`listing` has the last deployment's files. What was written here since is never replaced or removed."""
    digest = fingerprint(archive).sha256
    last = parse_versioned(listing.read_bytes(), str(listing), _VERSION) if listing.exists() else {}
    deployed: dict[str, list[str]] = last.get("files", {})
    closed: list[str] = last.get("folders", [])
    if last.get("sha256") == digest and all(os.path.lexists(workdir / name) for name in deployed):
        return
    try:
        with tarfile.open(archive) as tar:
            members = _checked_members(tar, archive)
            folders = {str(PurePosixPath(member.name)): member.mode for member in tar if member.isdir()}
            coming = {name: [_digest_in(tar, member)] for name, member in members.items()}
            # Recorded first, so that whatever an interrupted unpacking leaves is known for hostprep's own.
            known = {name: deployed.get(name, []) + coming.get(name, []) for name in deployed | coming}
            _write_listing(listing, None, known, sorted({*closed, *folders}))
            theirs = {name for name in known if _digest_of(workdir / name) not in (None, *known[name])}
            for name in deployed.keys() - members.keys() - theirs:
                _remove(workdir, name)
            # Before their files come, so that those are never in the open.
            for name, mode in folders.items():
                _give_folder(workdir / name, mode)
            for name, member in members.items():
                if name in theirs and not member.issym():
                    _close_to_others(workdir / name, member.mode)
                if name in theirs and coming[name] == deployed.get(name):
                    say(f"keeping {name}, which has changed here since it was deployed")
                    continue
                if name in theirs:
                    _set_aside(workdir / name)
                _extract(tar, member, workdir / name)
            for name in set(closed) - folders.keys():
                if any(each.startswith(f"{name}/") for each in members):
                    _give_folder(workdir / name, 0o755)
    except (tarfile.TarError, EOFError) as error:
        raise HostprepError(f"{archive} is damaged: {error}", _REMEDY) from error
    _write_listing(listing, digest, coming, sorted(folders))


def _digest_in(tar: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    content = None if member.issym() else tar.extractfile(member)
    return hashlib.sha256(content.read()).hexdigest() if content else member.linkname


def _digest_of(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else fingerprint(path).sha256 if path.is_file() else None


def _give_folder(path: Path, mode: int) -> None:
    if not path.is_symlink():
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(mode & 0o777 | stat.S_IRWXU)


def _close_to_others(path: Path, mode: int) -> None:
    """A file that has changed here is no more open than the deployed one."""
    now = path.lstat().st_mode
    if stat.S_ISREG(now) and now & 0o077 & ~mode:
        path.chmod(now & (mode & 0o077 | stat.S_IRWXU))


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.replaced-{number}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"WARNING: the deployment replaces a file that was written here; that one is now {aside}")


def _checked_members(tar: tarfile.TarFile, archive: Path) -> dict[str, tarfile.TarInfo]:
    members = {str(PurePosixPath(member.name)): member for member in tar if not member.isdir()}
    for member in tar:
        path = PurePosixPath(member.name)
        name = str(path)
        if path.is_absolute() or ".." in path.parts or any(str(parent) in members for parent in path.parents):
            raise HostprepError(f"{archive} holds {name}, which would land outside the job's folder", _REMEDY)
        if not (member.isfile() or member.isdir() or member.islnk() or member.issym()):
            raise HostprepError(f"{archive} holds {name}, which is neither a file nor a link", _REMEDY)
    return members


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if member.issym():
        target.unlink(missing_ok=True)
        target.symlink_to(member.linkname)
    elif content := tar.extractfile(member):
        # A draft that a kill has left would keep its mode, and may be read-only.
        target.with_name(f".{target.name}.partial").unlink(missing_ok=True)
        replace_file(target, content.read(), mode=member.mode & 0o777 | stat.S_IRUSR)


def _remove(workdir: Path, name: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        (workdir / name).unlink()
    with contextlib.suppress(OSError):  # ends at the first folder that is not empty
        for parent in list(Path(name).parents)[:-1]:
            (workdir / parent).rmdir()


def _write_listing(
    listing: Path, digest: str | None, files: dict[str, list[str]], folders: list[str]
) -> None:
    """`folders` are those that were given a mode of their own."""
    document = {"version": _VERSION, "sha256": digest, "files": files, "folders": folders}
    replace_file(listing, json.dumps(document).encode(), mode=0o600)
