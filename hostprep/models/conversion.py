"""Writing an FP8 model out as BF16, so that an interruption loses only the shards that were under way."""

import fcntl
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from hostprep.atomic import free_bytes, replace_file, sync
from hostprep.errors import HostprepError, InputError
from hostprep.models.fp8 import Fp8Model
from hostprep.models.reading import CONFIG
from hostprep.models.shards import INDEX, header_for
from hostprep.protocol.formats import parse_versioned
from hostprep.wording import size_text

VERSION = 1
RECORD = "hostprep-conversion.json"

_MOST_THREADS = 8
_SPARE_BYTES = 16 * 2**20  # for the index, and the file system's own needs


class Conversion:
    def __init__(self, source: Path, target: Path) -> None:
        real_source, real_target = source.resolve(), target.resolve()
        if real_target.is_relative_to(real_source) or real_source.is_relative_to(real_target):
            remedy = "The source is never written to; name a folder beside it."
            raise InputError(f"{target} and {source} overlap", remedy)
        self.source, self._target = Fp8Model(source), target
        self._tensors = {name: kept for name in self.source.shards if (kept := self.source.converted(name))}
        self._sizes = {
            name: len(header_for(kept)) + sum(t.size for t in kept) for name, kept in self._tensors.items()
        }
        self._extras: list[Path] = []
        self.left_out: list[str] = []
        for path in sorted(path for path in source.iterdir() if not path.name.startswith(".")):
            if path.is_dir():
                self.left_out.append(f"{path.name}/")
            elif path.suffix == ".safetensors":
                if path.name not in self.source.shards:
                    self.left_out.append(path.name)
            elif path.is_file() and path.name not in (CONFIG, INDEX, RECORD):
                self._extras.append(path)
        self.size = sum(self._sizes.values())
        self._stop = threading.Event()

    def run(self, advance: Callable[[int], None]) -> int:
        """Returns how many shards an earlier run had left."""
        try:
            self._require_own_folder()
            self._require_space()
            with self._locked():
                to_do = self._unfinished()
                advance(self.size - sum(self._sizes[name] for name in to_do))
                self._write_shards(to_do, advance)
                self._finish()
        except OSError as error:
            remedy = "Once that is fixed, the same command goes on from the shards that are done."
            raise HostprepError(f"{error.filename or self._target}: {error.strerror}", remedy) from None
        return len(self._sizes) - len(to_do)

    def _origin(self) -> dict[str, object]:
        """A fine-tuned model has its base's names and sizes, so they do not tell the two apart."""
        files = {name: (self.source.folder / name).stat() for name in self.source.shards}
        return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items()}

    def _require_own_folder(self) -> None:
        record = self._target / RECORD
        if record.exists():
            if parse_versioned(record.read_bytes(), str(record), VERSION).get("source") != self._origin():
                raise InputError(
                    f"{self._target} holds a conversion of other files than those in {self.source.folder}",
                    "Name another folder, or remove this one.",
                )
        elif self._target.exists():
            harmless = {"lost+found", f".{RECORD}.partial"}
            if not self._target.is_dir() or {path.name for path in self._target.iterdir()} - harmless:
                raise InputError(f"{self._target} is there already, and is not empty", "Name a new folder.")

    def _unfinished(self) -> list[str]:
        def is_done(name: str) -> bool:
            return (path := self._target / name).is_file() and path.stat().st_size == self._sizes[name]

        return [name for name in self._sizes if not is_done(name)]

    def _require_space(self) -> None:
        if not (to_do := self._unfinished()):
            return
        needed = sum(self._sizes[name] for name in to_do) + sum(path.stat().st_size for path in self._extras)
        needed += _SPARE_BYTES - sum(path.stat().st_size for path in map(self._draft, to_do) if path.exists())
        free = free_bytes(next(filter(Path.exists, (self._target, *self._target.absolute().parents))))
        if free is not None and free < needed:
            raise InputError(
                f"{self._target} needs {size_text(needed)}, and its disk has {size_text(free)} free",
                "Make room, or name a folder on another disk.",
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._target.mkdir(parents=True, exist_ok=True)
        folder = os.open(self._target, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HostprepError(f"another conversion is writing to {self._target}") from None
            except OSError:
                pass  # NFS cannot lock a folder
            record = {"version": VERSION, "source": self._origin()}
            replace_file(self._target / RECORD, json.dumps(record).encode())
            yield
        finally:
            os.close(folder)

    def _write_shards(self, names: list[str], advance: Callable[[int], None]) -> None:
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            try:
                writers = [pool.submit(self._write_shard, name, advance) for name in names]
                for writer in wait(writers, return_when=FIRST_EXCEPTION).done:
                    writer.result()
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)

    def _write_shard(self, name: str, advance: Callable[[int], None]) -> None:
        draft, tensors = self._draft(name), self._tensors[name]
        try:
            with draft.open("wb") as stream:
                advance(stream.write(header_for(tensors)))
                for piece in (piece for tensor in tensors for piece in self.source.content(tensor.name)):
                    if self._stop.is_set():
                        return
                    advance(stream.write(piece))
            sync(draft)
            draft.replace(self._target / name)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _draft(self, name: str) -> Path:
        return self._target / f".{name}.partial"

    def _finish(self) -> None:
        """The configuration comes last: without it, nothing takes the folder for a model."""
        # What is there is whole, and may have been edited since.
        for path in (path for path in self._extras if not (self._target / path.name).exists()):
            sync(draft := shutil.copyfile(path, self._draft(path.name)))
            draft.replace(self._target / path.name)
        if (self.source.folder / INDEX).exists() and not (self._target / INDEX).exists():
            tensors = [(tensor, name) for name, kept in self._tensors.items() for tensor in kept]
            index = {
                "metadata": {"total_size": sum(tensor.size for tensor, _ in tensors)},
                "weight_map": {tensor.name: name for tensor, name in tensors},
            }
            replace_file(self._target / INDEX, json.dumps(index, indent=2).encode() + b"\n")
        if not (config := self._target / CONFIG).exists():
            replace_file(config, json.dumps(self.source.plain_config(), indent=2).encode() + b"\n")
