"""`push`: files to every host, and once to a folder that hosts share."""

import hashlib
import os
import posixpath
import shutil
import socket
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from hostprep.config.textfile import suggest_file
from hostprep.errors import HostprepError, InputError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.logins import route_to
from hostprep.fleet.rsync import Rsync, Transfer
from hostprep.fleet.transport.ssh import SshTransport
from hostprep.node.push import Survey
from hostprep.protocol.requests import PushRequest
from hostprep.wording import size_text

# For each file's last block, and for the folders.
_BLOCK = 4096


@dataclass
class Delivery:
    folder: str
    via: str  # the host that receives for all that share the folder
    transfer: Transfer | None = None  # once it is done


@dataclass
class Source:
    path: Path
    name: str  # of the folder that it becomes; empty if its files go straight into the destination
    folders: list[str] = field(default_factory=list)

    @classmethod
    def at(cls, typed: str, has_destination: bool) -> "Source":
        """A slash at its end means a folder's contents, as to rsync. Shells add one, so only with a DEST."""
        path = Path(os.path.abspath(typed))
        if not (typed and (path.is_dir() or path.is_file())):
            raise InputError(f"there is no file or folder {typed}", suggest_file(Path(typed)))
        if shutil.which("rsync") is None:
            raise HostprepError("push needs rsync on this machine", "Install rsync 3.1 or later.")
        if not path.is_dir():
            return cls(path, "", ["."])
        folders = [os.path.relpath(folder, path) for folder, _, _ in os.walk(path)]
        return cls(path, "" if has_destination and typed.endswith(("/", "/.")) else path.name, folders)


class Push:
    def __init__(self, fleet: Fleet, source: Source, destination: str | None, forks: int) -> None:
        """A relative destination lies in `training.data_dir`."""
        self._fleet, self._source, self._forks = fleet, source, forks
        self.deliveries: dict[str, Delivery] = {}
        for host in fleet.selected:
            training = fleet.inventory.hosts[host].config.training
            folder = posixpath.normpath(posixpath.join(training.datasets, destination or "", source.name))
            self.deliveries[host] = Delivery(folder, host)
        self._needed: dict[str, Transfer] = {}

    def prepare(self) -> int | None:
        """The bytes to send, or None if a host has no room for them. Nothing is sent yet."""
        fleet = self._fleet
        for host in fleet.selected:
            try:
                if route_to(fleet, host).root_command is None:
                    raise HostprepError("push needs sudo, and Ansible becomes root here in another way")
            except HostprepError as error:
                fleet.failures[host] = HostFailure.of(error)
        surveys = self._survey(self._working(fleet.selected))
        # The server of a shared folder writes to its own disk.
        for host in sorted(surveys, key=lambda host: not surveys[host]["is_own_disk"]):
            if self.deliveries[host].via == host:
                for other in surveys:
                    if self._mark(host) in surveys[other]["marks"] and self.deliveries[other].via == other:
                        self.deliveries[other].via = host
        with closing(fleet.progress):
            receivers = [host for host in surveys if self.deliveries[host].via == host]
            for host in receivers:
                fleet.progress.working(host, "Comparing", is_brief=True)
            self._needed = dict(self._rsync(receivers, None))
        lacks = {
            host: lack
            for host, needed in self._needed.items()
            if (lack := self._lack(host, needed, surveys[host]))
        }
        fleet.failures |= lacks
        return None if lacks else sum(needed.size for needed in self._needed.values())

    def send(self, advance: Callable[[int], None]) -> None:
        done = dict(self._rsync(self._needed, advance))
        for host, delivery in self.deliveries.items():
            delivery.transfer = done.get(delivery.via)
            if failure := self._fleet.failures.get(delivery.via):
                self._fleet.failures.setdefault(host, failure)

    def _working(self, hosts: Collection[str]) -> list[str]:
        return [host for host in hosts if host not in self._fleet.failures]

    def _mark(self, host: str) -> str:
        return f"{self._fleet.invocation.id}-{self._fleet.selected.index(host)}"

    def _transfer(self, host: str) -> str:
        named = f"{socket.gethostname()} {self._source.path} {self.deliveries[host].folder}"
        return hashlib.sha256(os.fsencode(named)).hexdigest()

    def _request(
        self, action: Literal["survey", "unmark", "receive"], host: str, **arguments: Any
    ) -> PushRequest:
        user = self._fleet.inventory.hosts[host].config.training.user
        return PushRequest(action=action, user=user, folder=self.deliveries[host].folder, arguments=arguments)

    def _survey(self, hosts: list[str]) -> dict[str, Survey]:
        """Each leaves a mark, and then looks for the others'. That works on any shared file system."""
        fleet, marks = self._fleet, list(map(self._mark, hosts))

        def look(marks: list[str], inner: list[str]) -> dict[str, Survey]:
            return fleet.look(
                {
                    host: self._request(
                        "survey",
                        host,
                        transfer=self._transfer(host),
                        mark=self._mark(host),
                        marks=marks,
                        inner=inner,
                    )
                    for host in self._working(hosts)
                }
            )

        try:
            if len(hosts) > 1:
                look([], [])
            return look(marks, self._source.folders)
        finally:
            reached = [
                host for host in hosts if not (host in fleet.failures and fleet.failures[host].unreachable)
            ]
            fleet.transport.run(
                {host: self._request("unmark", host, mark=self._mark(host)) for host in reached}
            )

    def _lack(self, host: str, needed: Transfer, survey: Survey) -> HostFailure | None:
        folder, remedy = self.deliveries[host].folder, "Free some space, or leave it out with --limit."
        size = needed.size - survey["partial"] + needed.new_entries * _BLOCK
        if survey["free"] is not None and needed.files and size > survey["free"]:
            return HostFailure(
                f"{size_text(size)} are to come, and {folder} has {size_text(survey['free'])} free", remedy
            )
        if survey["free_files"] is not None and needed.new_entries > survey["free_files"]:
            problem = (
                f"{needed.new_entries} files are to come, and {folder} has inodes for {survey['free_files']}"
            )
            return HostFailure(problem, remedy)
        return None

    def _rsync(
        self, hosts: Collection[str], advance: Callable[[int], None] | None
    ) -> Iterator[tuple[str, Transfer]]:
        fleet, runs = self._fleet, {}
        for host in hosts:
            request = self._request("receive", host, transfer=self._transfer(host))
            completed = cast(SshTransport, fleet.transport).completed(host, request)
            runs[host] = Rsync(self._source.path, route_to(fleet, host), completed, fleet.invocation.scratch)
        with ThreadPoolExecutor(self._forks) as pool:
            try:
                results = dict(zip(runs, pool.map(lambda run: run.run(advance), runs.values()), strict=True))
            except BaseException:
                for run in runs.values():
                    run.interrupt()
                raise
        for host, result in results.items():
            if isinstance(result, HostFailure):
                fleet.failures[host] = result
            else:
                yield host, result
