"""One run of rsync to one host."""

import json
import os
import posixpath
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hostprep.fleet.failures import HostFailure, explain
from hostprep.fleet.route import Route
from hostprep.fleet.transport import remote_shell
from hostprep.node.push import PARTIAL, Survey

_OPTIONS = (
    *("--recursive", "--links", "--times", "--omit-dir-times", "--chmod=u+rwX", "--keep-dirlinks"),
    # A model in Hugging Face's cache is links to files outside its folder.
    "--copy-unsafe-links",
    # A file has its name only once it is whole, so that no job reads half of one.
    f"--partial-dir={PARTIAL}",
    *("--no-inc-recursive", "--no-human-readable", "--stats", "--outbuf=N"),
)
_PROGRESS = re.compile(r"\s*(\d+)\s+\d+%")
# A line of --out-format="%i %l %n". `size_change` is + for what is new.
_ITEM = re.compile(r"[<>ch.](?P<kind>[fdL]).(?P<size_change>.)\S* +(?P<size>\d+) (?P<name>.*)")
# For each file's last block, and for the folders.
_BLOCK = 4096
_SILENT_SECONDS = 600
_TIMED_OUT = 30


@dataclass
class Need:
    """Of one file system on the host."""

    entries: int = 0
    added: int = 0
    largest_replaced: int = 0  # of the files that keep their size, which free as much one by one

    @property
    def size(self) -> int:
        return self.added + self.largest_replaced + self.entries * _BLOCK


@dataclass(frozen=True)
class Transfer:
    files: int  # that were not there, or differed
    size: int  # of those
    sent: int  # the bytes of them that the host did not have
    needs: dict[str, Need]  # by the keys of the survey's `rooms`, and only where it has just counted


class Rsync:
    def __init__(
        self, source: Path, route: Route, request: Mapping[str, object], scratch: Path, survey: Survey
    ) -> None:
        # Compression would be slower than most links, and weights do not shrink.
        route = replace(route, ssh=[word for word in route.ssh if word != "-C"])
        told = {"route": asdict(route), "request": request, "scratch": str(scratch)}
        self._environment = os.environ | {remote_shell.VARIABLE: json.dumps(told), "LC_ALL": "C"}
        self._source, self._survey = source, survey
        self._child: subprocess.Popen[str] | None = None
        self._is_interrupted = False

    def run(self, advance: Callable[[int], None] | None) -> Transfer | HostFailure:
        """Without `advance` it only counts."""
        python = sys.executable.replace("'", "''")  # rsync's own way to quote
        command = [
            "rsync",
            *_OPTIONS,
            f"--timeout={_SILENT_SECONDS}",
            f"--rsh='{python}' -P -m {remote_shell.__name__}",
        ]
        command += ["--info=progress2"] if advance else ["--dry-run", "--out-format=%i %l %n"]
        # Where the host rounds times, every file would differ at every push.
        command += ["--modify-window=-1"] if self._survey["has_exact_times"] else []
        command += [f"{self._source}/"] if self._source.is_dir() else ["--copy-links", str(self._source)]
        figures, done, needs = {}, 0, dict[str, Need]()
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            if self._is_interrupted:
                return HostFailure("interrupted")
            # The node's program is already in the folder, so its name needs no quoting.
            with subprocess.Popen(
                [*command, "node:./"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                errors="replace",
            ) as self._child:
                for line in self._child.stdout or ():
                    if advance and (found := _PROGRESS.match(line)):
                        advance(int(found[1]) - done)
                        done = int(found[1])
                    elif found := _ITEM.match(line):
                        self._count(found, needs)
                    elif found := re.match(r"([A-Z][\w ]+): (\d+)", line):
                        figures[found[1]] = int(found[2])
            errors.seek(0)
            if self._child.returncode:
                return _failure(errors.read(), self._child.returncode)
        names = ("Number of regular files transferred", "Total transferred file size", "Literal data")
        files, size, sent = (figures.get(name, 0) for name in names)
        return Transfer(files, size, sent, needs)

    def _count(self, item: re.Match[str], needs: dict[str, Need]) -> None:
        name = os.fsdecode(
            re.sub(rb"\\#(\d{3})", lambda octal: bytes([int(octal[1], 8)]), item["name"].encode())
        )
        folder = posixpath.dirname(name)
        while folder and folder not in self._survey["volumes"]:
            folder = posixpath.dirname(folder)
        need = needs.setdefault(self._survey["volumes"].get(folder, "."), Need())
        need.entries += item["size_change"] == "+"
        if item["kind"] == "f" and item["size_change"] in "+s":
            need.added += int(item["size"])
        elif item["kind"] == "f":
            need.largest_replaced = max(need.largest_replaced, int(item["size"]))

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._child:
            self._child.terminate()


def _failure(said: str, status: int) -> HostFailure:
    if found := re.search(rf"^{remote_shell.FAILURE_MARK}(.*)", said, re.MULTILINE):
        return HostFailure(**json.loads(found[1]))
    if found := re.search(r'\[receiver\] mkstemp "(.*)/[^/]*" failed: Permission denied', said):
        problem = f"the training user may not write to {found[1]}"
        return HostFailure(problem, "Give it to that user, and run the command again.")
    lines = [line for line in said.splitlines() if line.strip()]
    causes = [line for line in lines if not line.startswith("rsync error:")] or lines
    event = "unreachable" if status == _TIMED_OUT else "failed"
    return explain({"event": event, "task": "rsync", "message": "\n".join(causes[:5]), "remedy": ""})
