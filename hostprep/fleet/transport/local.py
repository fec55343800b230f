"""This machine, asked in this process. It needs neither root nor Ansible, and changes no setting."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hostprep.errors import HostprepError, UnsupportedError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.transport.base import OnWork, Outcome, Transport
from hostprep.node.serving import answer
from hostprep.node.system.machine import Machine
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import PieceRequest, Request


class LocalTransport(Transport):
    def run(self, requests: Mapping[str, Request], on_work: OnWork | None = None) -> Outcome:
        outcome = Outcome()
        for host, request in requests.items():
            if on_work:
                on_work(host, request["action"])
            try:
                outcome.replies[host] = self._answer(host, request)
            except HostprepError as error:
                outcome.failures[host] = HostFailure.of(error)
        return outcome

    def put(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes], on_work: OnWork) -> Outcome:
        raise UnsupportedError("every change to a host goes through Ansible", "Pass --local.")

    def get(self, host: str, pieces: Sequence[tuple[PieceRequest, Path | None]]) -> Outcome:
        replies = []
        for request, target in pieces:
            if (outcome := self.run({host: request})).failures:
                return outcome
            replies.append(outcome.replies[host])
            if target:
                shutil.copyfile(replies[-1]["path"], target)
        return Outcome({host: replies})

    def _answer(self, host: str, request: Request) -> Any:
        return answer(Machine(), request)
