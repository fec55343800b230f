"""`job fetch`: a job's result or one of its checkpoints, in checked pieces that a later run goes on from."""

import hashlib
import json
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from hostprep.errors import HostprepError, InputError
from hostprep.fleet.fleet import Fleet
from hostprep.jobs import control
from hostprep.node.jobs.outputs import Listing
from hostprep.protocol import manifest, paths
from hostprep.protocol.checkpoint_folder import step_of
from hostprep.protocol.job_status import JobStatus
from hostprep.protocol.requests import PieceRequest, Span
from hostprep.protocol.resume_pattern import is_store
from hostprep.wording import size_text, some_of

# Marks a folder as one that a fetch may write into again, and holds the files that are on their way.
_WORK = ".hostprep-fetch"
_PIECES_AT_ONCE = 8
_MOST_SPANS = 2000


@dataclass
class Fetched:
    folder: Path
    files: list[str] = field(default_factory=list)  # all that the folder now has of this host's
    size: int = 0  # of what was downloaded
    # The job was writing them, or its user may not read them.
    left_out: list[str] = field(default_factory=list)
    looked_in: list[str] = field(default_factory=list)  # on the host
    is_checkpoint: bool = False
    hint: str = ""  # where else the job's work is


def is_empty(fetched: Mapping[str, Fetched]) -> bool:
    """The list of packages is hostprep's, and no result."""
    return not any({*each.files, *each.left_out} - {paths.ENVIRONMENT_LOCK} for each in fetched.values())


def fetch(
    fleet: Fleet, name: str, target: Path, step: int | None, stage: int | None = None
) -> dict[str, Fetched]:
    """Of a file that several nodes have, the first node's counts."""
    _require_own_folder(target, name)
    statuses = control.of_nodes(fleet, name)
    if hosts := control.outlasting(fleet, statuses, name):
        raise InputError(
            f"job {name} has been removed from the nodes that ran it last, and is older on {some_of(hosts)}",
            f"Its outputs are still on those nodes. `--limit {','.join(hosts)}` fetches the older ones.",
        )
    found = {host: installed[name] for host, installed in statuses.items()}
    in_order = sorted(found, key=lambda host: [*found[host]["hosts"], host].index(host))
    partial = [job for job in found.values() if not _has_everything(job, step)]
    if any(host in fleet.failures for job in partial for host in job["hosts"]):
        return {}  # another node's file would stand in for one of that node's
    fetched = {
        host: Fetched(target, is_checkpoint=step is not None, hint=_hint(found[host])) for host in in_order
    }
    if step is not None:
        folders = _checkpoint_folders(fleet, name, in_order, step, stage)
        parts = _fetch_folder(fleet, name, folders, f"checkpoint-{step}", fetched)
        if not fleet.failures.keys() & found:
            _seal(target / f"checkpoint-{step}", parts)
        return fetched
    _fetch_folder(fleet, name, {host: str(found[host]["output_dir"]) for host in in_order}, "", fetched)
    # A script may save elsewhere than where it is told to.
    for job in list(found.values())[:1]:
        own = (each for each in job["folders"] if not is_store(Path(each)))
        outside = [each for each in own if not PurePosixPath(each).is_relative_to(str(job["output_dir"]))]
        taken = {file.partition("/")[0] for each in fetched.values() for file in each.files}
        for folder, inner in distinct_names(outside, taken).items():
            _fetch_folder(fleet, name, dict.fromkeys(in_order, folder), inner, fetched)
        if job["has_outputs"]:
            _fetch_further_results(fleet, name, fetched)
    return fetched


def download(fleet: Fleet, host: str, name: str, path: str, target: Path) -> Path:
    """One of the job's own files."""
    folder, file = posixpath.split(path)
    _fetch_folder(fleet, name, {host: folder}, "", {host: Fetched(target)}, [file])
    return target / file


def _has_everything(job: JobStatus, step: int | None) -> bool:
    """Whether what is asked for lies in a folder that all its nodes share."""
    is_inside = all(PurePosixPath(each).is_relative_to(str(job["output_dir"])) for each in job["folders"])
    return job["is_output_shared"] and is_inside and (step is not None or not job["has_outputs"])


def _fetch_further_results(fleet: Fleet, name: str, fetched: dict[str, Fetched]) -> None:
    """Those of the working folder keep their paths, unless the output folder has that name too."""
    replies = fleet.look({host: {"action": "outputs", "job": name} for host in fetched})
    places = {path: place for reply in replies.values() for path, place in reply.get(name, {}).items()}
    taken = {file.partition("/")[0] for each in fetched.values() for file in each.files}
    groups: dict[tuple[str, str], list[str]] = {}
    for path, place in places.items():
        short = place.removeprefix("_workdir/")
        inner = posixpath.dirname(place if short.partition("/")[0] in taken else short)
        groups.setdefault((posixpath.dirname(path), inner), []).append(posixpath.basename(path))
    for (folder, inner), names in groups.items():
        _fetch_folder(fleet, name, dict.fromkeys(fetched, folder), inner, fetched, names)


def distinct_names(folders: list[str], taken: set[str]) -> dict[str, str]:
    """The shortest ending of each path that no other has, and that begins with none of `taken`."""
    split, names = [PurePosixPath(folder).parts[1:] for folder in folders], {}
    for folder, parts in zip(folders, split, strict=True):
        endings = (parts[-count:] for count in range(1, len(parts) + 1))
        free = (
            ending
            for ending in endings
            if ending[0] not in taken
            and not any(other[-len(ending) :] == ending for other in split if other != parts)
        )
        names[folder] = "/".join(next(free, ("_root", *parts)))
    return names


def _hint(job: JobStatus) -> str:
    if job["checkpoint"]:
        return f"The job has only checkpoints. --step {step_of(Path(job['checkpoint']))} fetches the newest."
    if job["saved"]:
        return f"The job has saved {some_of(job['saved'])}. Use $HOSTPREP_OUTPUT_DIR, or `outputs`."
    return ""


def _fetch_folder(
    fleet: Fleet,
    name: str,
    folders: dict[str, str],
    inner: str,
    fetched: dict[str, Fetched],
    only: Sequence[str] = (),
) -> list[manifest.Manifest]:
    """Into `inner`, adding to `fetched`. Returns the nodes' manifests, if the folder is a checkpoint."""
    listings = fleet.look(
        {
            host: {"action": "files", "job": name, "folder": folders[host], "only": list(only)}
            for host in folders
        }
    )
    taken, parts = set[str](), []
    for host, folder in folders.items():
        if fleet.failures.keys() & folders:
            break
        total = fetched[host]
        total.looked_in.append(folder)
        download = _Download(fleet, host, name, folder, total.folder / _WORK, total.folder / inner)
        new = download.run(listings[host][name], taken - {manifest.FILE_NAME})
        taken |= {*new.files, *new.left_out}
        total.files += [posixpath.join(inner, file) for file in new.files]
        total.left_out += [posixpath.join(inner, file) for file in new.left_out]
        total.size += new.size
        if step_of(Path(inner)) and manifest.FILE_NAME in new.files:
            parts.append(manifest.read_manifest(new.folder))
            (new.folder / manifest.FILE_NAME).unlink()
    return parts


def _require_own_folder(target: Path, name: str) -> None:
    mark = target / _WORK / "job"
    is_ours = mark.is_file() and mark.read_text() == name
    if target.exists() and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise InputError(
            f"{target} exists, and is not from a fetch of job {name}", "Name a new or empty folder."
        )


def _checkpoint_folders(
    fleet: Fleet, name: str, hosts: list[str], step: int, stage: int | None
) -> dict[str, str]:
    listed = control.checkpoints(fleet, name, hosts)
    sealed = {
        host: [each for each in listed[host] if each["state"] == "sealed" and each["stage"]]
        for host in hosts
        if host in listed
    }
    having = [each["stage"] or 0 for found in sealed.values() for each in found if each["step"] == step]
    wanted, folders = stage or max(having, default=None), {}
    for host, found in sealed.items():
        steps = {each["step"]: each["path"] for each in found if wanted in (None, each["stage"])}
        if step not in steps:
            raise InputError(
                f"{host} has no sealed checkpoint of step {step}" + (f" in stage {stage}" if stage else ""),
                f"It has: {', '.join(map(str, steps)) or 'none'}.",
            )
        folders[host] = steps[step]
    return folders


def _seal(checkpoint: Path, parts: list[manifest.Manifest]) -> None:
    if not parts:
        raise HostprepError(f"{checkpoint.name} was pruned on its way here", "Fetch a later one.")
    whole = manifest.joined(parts)
    for name, expected in whole.files.items():
        if damage := manifest.damage(checkpoint, name, expected):
            raise HostprepError(f"{checkpoint} does not match its manifest: {damage}", "Fetch another step.")
    manifest.write_manifest(checkpoint, whole)


@dataclass
class _Download:
    fleet: Fleet
    host: str
    job: str
    source: str
    work: Path
    destination: Path

    def run(self, listing: Listing, taken: set[str]) -> Fetched:
        self._files = {name: stamp for name, stamp in listing["files"].items() if name not in taken}
        if outside := [name for name in self._files if name[:1] == "/" or ".." in PurePosixPath(name).parts]:
            raise HostprepError(f"{self.host} lists {outside[0]!r}, which is outside the job's folder")
        self._result = Fetched(self.destination)
        try:
            self._download(listing["piece_size"])
        except OSError as error:
            raise HostprepError(
                f"cannot write {error.filename or self.destination}: {error.strerror}"
            ) from None
        self._result.files = sorted(filter(self._is_here, self._files))
        return self._result

    def _download(self, piece_size: int) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        (self.work / "job").write_text(self.job)
        pieces = list(self._pieces(piece_size))
        total, token = sum(span[2] for piece in pieces for span in piece), secrets.token_hex(16)
        if total > (free := shutil.disk_usage(self.work).free):
            raise HostprepError(
                f"{size_text(total)} are to come, and {self.destination} has {size_text(free)} free"
            )
        clear = PieceRequest(action="piece", job=self.job, folder=self.source, token=token, spans=[])
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            batch = pieces[start : start + _PIECES_AT_ONCE]
            targets = [self.work.absolute() / f"piece-{index}" for index in range(len(batch))]
            requests: list[PieceRequest] = [{**clear, "spans": spans} for spans in batch]
            with closing(self.fleet.progress) as progress:
                progress.working(self.host, f"Fetching {size_text(total - self._result.size)}")
                outcome = self.fleet.transport.get(
                    self.host, [*zip(requests, targets, strict=True), (clear, None)]
                )
            replies = self.fleet.note(outcome).replies
            if self.host not in replies:
                return
            for spans, path, reply in zip(batch, targets, replies[self.host], strict=False):
                self._result.left_out += [
                    name for name in reply["left_out"] if name not in self._result.left_out
                ]
                self._unpack(path, spans, reply["sha256"])

    def _pieces(self, piece_size: int) -> Iterator[list[Span]]:
        piece: list[Span] = []
        space = piece_size
        for name, (size, changed) in self._files.items():
            draft = self._draft(name)
            offset, is_owed = (
                min(draft.stat().st_size, size) if draft.exists() else 0,
                not self._is_here(name),
            )
            while is_owed:
                length = min(size - offset, space)
                piece.append((name, offset, length, changed))
                offset, space, is_owed = offset + length, space - length, offset + length < size
                if not space or len(piece) == _MOST_SPANS:
                    yield piece
                    piece, space = [], piece_size
        if piece:
            yield piece

    def _unpack(self, piece: Path, spans: list[Span], sha256: str) -> None:
        if manifest.fingerprint(piece).sha256 != sha256:
            raise HostprepError(
                f"a piece from {self.host} arrived damaged", "Run this again; it goes on from there."
            )
        with piece.open("rb") as stream:
            for name, offset, length, changed in spans:
                data, draft = stream.read(length), self._draft(name)
                self._result.size += length
                if name in self._result.left_out:
                    draft.unlink(missing_ok=True)
                    continue
                with draft.open("ab") as file:
                    file.write(data)
                if offset + length == self._files[name][0]:
                    os.utime(draft, ns=(changed, changed))
                    (self.destination / name).parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(self.destination / name)
        piece.unlink()

    def _draft(self, name: str) -> Path:
        """Named after the very version of the file, so that a later fetch goes on only with the same."""
        version = json.dumps([self.host, self.source, name, self._files[name]])
        return self.work / hashlib.sha256(version.encode()).hexdigest()

    def _is_here(self, name: str) -> bool:
        path, (size, changed) = self.destination / name, self._files[name]
        # Some file systems keep times less finely.
        return path.is_file() and path.stat().st_size == size and abs(path.stat().st_mtime_ns - changed) < 1e6
