"""The exchange of states between any two hosts of a job with spares."""

from collections.abc import Callable, Mapping
from typing import Protocol

from hostprep.node.supervisor.signed import TIMEOUT_SECONDS, Call, Server, connected, read_key
from hostprep.node.supervisor.spares.host_state import HostState
from hostprep.node.system.machine import describe
from hostprep.protocol.job_spec import JobSpec

_VERSION = 1

# From the caller's name and state, to this host's.
Answer = Callable[[str, HostState], HostState]


class Exchange(Protocol):
    def listen(self, answer: Answer) -> str:
        """Call it again and again. Returns what keeps this host from listening."""

    def call(self, host: str, own: HostState) -> HostState:
        """Raises OSError if that host does not answer."""


class TcpExchange:
    def __init__(self, spec: JobSpec, addresses: Callable[[], Mapping[str, str]]) -> None:
        self._spec, self._addresses = spec, addresses
        self._key = read_key(spec.peer_key_file or "")
        self._job = {"version": _VERSION, "job": spec.name, "deployment": spec.deployment}
        self._server: Server | None = None
        self._address = ""

    def listen(self, answer: Answer) -> str:
        self._answer, address, port = answer, self._addresses()[self._spec.host], self._spec.spares_port
        if self._server and address != self._address:
            self.close()
        try:
            self._server, self._address = self._server or Server((address, port), self._take), address
        except OSError as error:
            return f"it cannot listen on {address} port {port}: {describe(error)}"
        return ""

    def call(self, host: str, own: HostState) -> HostState:
        if (address := self._addresses().get(host)) is None:
            raise OSError("its address is not known")
        # With the callee's name, since another host of the job may have been given its address.
        greeting = self._job | {"caller": self._spec.host, "callee": host}
        with connected((address, self._spec.spares_port), self._key, TIMEOUT_SECONDS, **greeting) as talk:
            talk.send(b"call", own.encoded())
            return HostState.decoded(talk.receive(b"answer"))

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _take(self, call: Call) -> None:
        expected, caller = self._job | {"callee": self._spec.host}, call.greeting["caller"]
        if expected.items() <= call.greeting.items() and caller in self._spec.pool:
            talk = call.accept(self._key)
            talk.send(b"answer", self._answer(caller, HostState.decoded(talk.receive(b"call"))).encoded())
