"""`push`: files to every host, and once to a folder that hosts share."""

import hashlib
import os
import posixpath
import socket
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from hostprep.errors import HostprepError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.logins import route_to
from hostprep.fleet.push_source import Source
from hostprep.fleet.rsync import Need, Rsync, Transfer
from hostprep.fleet.transport.ssh import SshTransport
from hostprep.node.push import Survey
from hostprep.protocol.requests import PushRequest
from hostprep.wording import size_text


@dataclass
class Delivery:
    folder: str
    via: str  # the host that receives for all that share the folder
    transfer: Transfer | None = None  # once it is done


class Push:
    def __init__(self, fleet: Fleet, source: Source, destination: str | None, forks: int) -> None:
        """A relative destination lies in `training.data_dir`."""
        self._fleet, self._source, self._forks = fleet, source, forks
        self.deliveries: dict[str, Delivery] = {}
        for host in fleet.selected:
            training = fleet.inventory.hosts[host].config.training
            folder = posixpath.normpath(posixpath.join(training.datasets, destination or "", source.name))
            self.deliveries[host] = Delivery(folder, host)
        self._surveys: dict[str, Survey] = {}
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
        surveys = self._surveys = self._survey(self._working(fleet.selected))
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
            for inner, need in needed.needs.items()
            if (lack := self._lack(host, inner, need))
        }
        fleet.failures |= lacks
        return None if lacks else sum(needed.size for needed in self._needed.values())

    def send(self, advance: Callable[[int], None]) -> None:
        # rsync counts a file twice if it has to send it again.
        done = {
            host: replace(self._needed[host], sent=it.sent) for host, it in self._rsync(self._needed, advance)
        }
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

    def _lack(self, host: str, inner: str, need: Need) -> HostFailure | None:
        folder = posixpath.normpath(posixpath.join(self.deliveries[host].folder, inner))
        room, remedy = self._surveys[host]["rooms"][inner], "Free some space, or leave it out with --limit."
        if room["free"] is not None and (size := need.size - room["partial"]) > room["free"]:
            return HostFailure(
                f"{size_text(size)} are to come, and {folder} has {size_text(room['free'])} free", remedy
            )
        if room["free_files"] is not None and need.entries > room["free_files"]:
            problem = f"{need.entries} files are to come, and {folder} has inodes for {room['free_files']}"
            return HostFailure(problem, remedy)
        return None

    def _rsync(
        self, hosts: Collection[str], advance: Callable[[int], None] | None
    ) -> Iterator[tuple[str, Transfer]]:
        fleet, runs = self._fleet, {}
        for host in hosts:
            request = self._request("receive", host, transfer=self._transfer(host))
            completed = cast(SshTransport, fleet.transport).completed(host, request)
            route, scratch = route_to(fleet, host), fleet.invocation.scratch
            runs[host] = Rsync(self._source.path, route, completed, scratch, self._surveys[host])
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
