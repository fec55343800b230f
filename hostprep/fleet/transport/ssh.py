"""Reading over the system's ssh. Changes, and hosts that only Ansible can reach, go through Ansible."""

import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from hostprep.fleet.failures import HostFailure
from hostprep.fleet.inventory import Inventory
from hostprep.fleet.transport.ansible import AnsibleTransport
from hostprep.fleet.transport.base import Deliver, OnWork, Outcome, Transport
from hostprep.fleet.transport.session import Session, SessionError
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import CHANGES, WATCHED, WITHOUT_ROOT, PieceRequest, Request

# How sshd turns a login away while too many are under way (MaxStartups), as on a jump host.
_TURNED_AWAY = re.compile(r"kex_exchange_identification: (read: )?Connection (closed|reset)")
_TRIES_WHEN_TURNED_AWAY = 4
_LONGEST_PAUSE_SECONDS = 30
# Without a reply to a request that is followed. One that cannot be asked again gets longer.
_SILENT_SECONDS, _SILENT_SECONDS_ONCE = 15, 120
_NEEDS_ROOT = "hostprep needs root on the host"


class SshTransport(Transport):
    def __init__(self, ansible: AnsibleTransport, inventory: Inventory, forks: int) -> None:
        self._ansible, self._hosts, self._forks = ansible, inventory.hosts, forks
        self._is_direct = os.environ.get("HOSTPREP_TRANSPORT") != "ansible"
        self._logging_in = threading.Semaphore(forks)
        self._sessions: set[Session] = set()
        self._is_closed = False
        self._sudo_failures: dict[str, HostFailure] = {}  # of the hosts that are asked without root
        self._lost: set[str] = set()  # their shared connections may be dead without knowing it

    def run(self, requests: Mapping[str, Request], on_work: OnWork | None = None) -> Outcome:
        if any(request["action"] in CHANGES for request in requests.values()):
            return self._ansible.run(requests, on_work)
        if on_work:
            for host, request in requests.items():
                on_work(host, request["action"])
        outcome = Outcome()
        self._ask_all(requests, outcome.add, follows=False)
        return Outcome(
            {host: outcome.replies[host] for host in requests if host in outcome.replies},
            {host: outcome.failures[host] for host in requests if host in outcome.failures},
        )

    def follow(self, requests: Mapping[str, Request], deliver: Deliver) -> None:
        self._ask_all(requests, deliver, follows=True)

    def put(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes], on_work: OnWork) -> Outcome:
        return self._ansible.put(plans, uploads, on_work)

    def get(self, host: str, pieces: Sequence[tuple[PieceRequest, Path | None]]) -> Outcome:
        completed = [(cast(PieceRequest, self.completed(host, request)), path) for request, path in pieces]
        if not self.is_direct(host, completed[0][0]):
            return self._ansible.get(host, completed)
        replies = []
        try:
            for request, path in completed:
                with self.session(host, {**request, "is_sent": bool(path)}) as session:
                    replies.append(session.reply())
                    if path:
                        with path.open("wb") as piece:
                            piece.writelines(iter(session.read, b""))
        except SessionError as error:
            return Outcome(failures={host: error.failure})
        return Outcome({host: replies})

    def close(self) -> None:
        self._is_closed = True
        for session in list(self._sessions):
            session.interrupt()
        self._ansible.close()

    def completed(self, host: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """With who is to answer it."""
        if request["action"] not in WITHOUT_ROOT:
            return dict(request)
        user = self._hosts[host].config.training.user
        return {**request, "training_user": user, "as_login": host in self._sudo_failures}

    def is_direct(self, host: str, request: Mapping[str, Any]) -> bool:
        route = self._hosts[host].route
        is_wanted = self._is_direct or request["action"] == "tensorboard"  # which a playbook cannot keep
        return is_wanted and route is not None and bool(route.root_command or request.get("as_login"))

    @contextmanager
    def session(self, host: str, request: Mapping[str, Any], follows: bool = False) -> Iterator[Session]:
        """One in which the request has been sent."""
        try:
            session = self._logged_in(host, bool(request.get("as_login")))
            try:
                session.ask(request, follows)
                yield session
            finally:
                self._sessions.discard(session)
                session.close()
        except SessionError as error:
            if not self._is_closed:
                self._ansible.invocation.note(
                    f"$ {self._hosts[host].route}\n{error.said or error.failure.message}"
                )
            if follows and error.failure.unreachable:
                self._lost.add(host)
            raise

    def _logged_in(self, host: str, as_login: bool) -> Session:
        route, tries = self._hosts[host].route, 0
        assert route is not None
        while True:
            with self._logging_in:
                if self._is_closed:
                    raise SessionError(HostFailure("interrupted"))
                session = Session(route, self._ansible.invocation.scratch, as_login, host not in self._lost)
                self._sessions.add(session)
                try:
                    session.log_in()
                    return session
                except SessionError as error:
                    self._sessions.discard(session)
                    session.close()
                    allowed = max(
                        route.retries, _TRIES_WHEN_TURNED_AWAY * bool(_TURNED_AWAY.search(error.said))
                    )
                    if tries >= allowed or error.failure.refused_by or not error.failure.unreachable:
                        raise
            time.sleep(min(2**tries, _LONGEST_PAUSE_SECONDS) * random.uniform(0.2, 0.8))
            tries += 1

    def _ask_all(self, requests: Mapping[str, Request], deliver: Deliver, follows: bool) -> None:
        direct = [host for host, request in requests.items() if self.is_direct(host, request)]
        rest = {host: request for host, request in requests.items() if host not in direct}
        groups = [(self._ansible.ask, rest)] if rest else []
        groups += [(partial(self._ask_directly, follows=follows), {host: requests[host]}) for host in direct]
        # A request that is followed keeps its thread, so only its login counts against the forks.
        pool = ThreadPoolExecutor(len(groups) + 1 if follows else self._forks + bool(rest))
        try:
            for work in as_completed([pool.submit(self._ask_group, *group, deliver) for group in groups]):
                work.result()
        except BaseException:
            self.close()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask_group(
        self, ask: Callable[[Any, Deliver], None], requests: Mapping[str, Request], deliver: Deliver
    ) -> None:
        """Where sudo is refused, what needs no root is asked again without it."""
        refused: dict[str, Request] = {}

        def sort(host: str, result: Any, has_more: bool) -> None:
            if isinstance(result, HostFailure) and requests[host]["action"] in WITHOUT_ROOT:
                if result.refused_by == "sudo" and host not in self._sudo_failures:
                    self._sudo_failures[host], refused[host] = result, requests[host]
                    return
                if result.message == _NEEDS_ROOT:
                    result = self._sudo_failures.get(host, result)
            deliver(host, result, has_more)

        ask({host: self.completed(host, request) for host, request in requests.items()}, sort)
        if refused:
            self._ask_group(ask, refused, deliver)

    def _ask_directly(self, requests: Mapping[str, Request], deliver: Deliver, follows: bool) -> None:
        ((host, request),) = requests.items()
        action = request["action"]
        patience = (_SILENT_SECONDS if action in WATCHED else _SILENT_SECONDS_ONCE) if follows else None
        try:
            with self.session(host, request, follows) as session:
                while True:
                    reply = session.reply(patience)
                    if action == "reach":
                        reply |= {"asked": session.asked, "answered": time.time()}
                    if not follows or _is_last(action, reply):
                        break
                    deliver(host, reply, True)
        except SessionError as error:
            reply = error.failure
        deliver(host, reply, False)


def _is_last(action: str, reply: Any) -> bool:
    return (action == "logs" and not reply) or (action == "exec" and reply["status"] is not None)
