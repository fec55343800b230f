"""bench across hosts: each by itself, then in pairs, and once more wherever something looks slow."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

from hostprep.bench.pairs import Links, Pair, in_rounds, rounds_for
from hostprep.bench.verdicts import NETWORK, Judge, fleet_medians, gpus_of, short_of_gpus
from hostprep.config.schema import HostConfig
from hostprep.errors import HostprepError
from hostprep.fleet.cluster import Cluster
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet, ProgressDisplay
from hostprep.fleet.transport.local import LocalTransport
from hostprep.node.checks.findings import Findings
from hostprep.node.checks.registry import silenced
from hostprep.protocol.bench import BenchError, BenchRequest, BenchResults
from hostprep.protocol.requests import HostRequest
from hostprep.protocol.snapshot import ProbeRequest, Snapshot
from hostprep.provision.host import hosts_of
from hostprep.provision.topics.network import NAME_THE_NETWORK

# Below a job's usual port. Each round takes the next, so that none waits for the last one's sockets.
_FIRST_PORT = 28500

# Has hosts answer their requests at the same time. Those that give no answer end up among the failures.
Ask = Callable[[Mapping[str, BenchRequest], str], dict[str, BenchResults]]


@dataclass(frozen=True)
class BenchOptions:
    tests: list[str]
    seconds: float
    python: str | None
    earlier: Mapping[str, BenchResults]


@dataclass(frozen=True)
class Endpoint:
    """Where a host meets the others."""

    address: str
    interface: str


@dataclass
class Bench:
    options: BenchOptions
    configs: Mapping[str, HostConfig]
    ask: Ask
    failures: dict[str, HostFailure]
    results: dict[str, BenchResults] = field(default_factory=dict)
    _failed_pairs: dict[str, dict[str, str]] = field(default_factory=dict)
    _medians: dict[str, dict[tuple[str, str], float]] = field(default_factory=dict)
    _port: int = _FIRST_PORT

    def run(self, endpoints: Mapping[str, Endpoint | BenchError], at_once: int) -> dict[str, Findings]:
        # Even with no test of its own, a host says which GPUs it has.
        requests = {
            name: self._request_for(name, self.options.tests)
            for name in self.configs
            if name not in self.failures
        }
        self.results = self.ask(requests, "Measuring")
        paired = self._pairable(endpoints) if NETWORK in self.options.tests else {}
        self._meet(_merged([rounds_for(names) for names in self._alike(list(paired))]), paired, at_once)
        # Fixed now: a second measurement, with the others at rest, would raise the bar for them.
        self._medians = fleet_medians(self.results)
        self._measure_again()
        self._meet(in_rounds(Links(self._judges()).second_opinions()), paired, at_once)
        return self._findings(paired)

    def _findings(self, paired: Collection[str]) -> dict[str, Findings]:
        judges = self._judges()
        links, lacking, findings = Links(judges), short_of_gpus(self.results, self.options.earlier), {}
        for name, config in self.configs.items():
            found = judges[name].findings(self.options.tests) if name in judges else {}
            if name in paired:
                found[f"bench.{NETWORK}"] = links.verdict(name)
            if name in lacking:
                found["fleet.gpus"] = lacking[name]
            if failure := self.failures.get(name):
                found["host.access"] = failure.as_verdict("the host could not be measured")
            findings[name] = silenced(found, config.check_policy)
        return findings

    def _request_for(
        self, name: str, tests: list[str], meeting: dict[str, Any] | None = None
    ) -> BenchRequest:
        config, training = self.configs[name], self.configs[name].training
        return BenchRequest(
            tests,
            self.options.seconds,
            self.options.python,
            training.user,
            {variable: value for variable, value in training.env.items() if value is not None},
            [training.runs, training.datasets],
            config.driver.expendable,
            meeting,
        )

    def _judges(self) -> dict[str, Judge]:
        return {
            name: Judge(
                results,
                self._medians[name],
                self.options.earlier.get(name),
                self.configs[name].check_policy,
                self._failed_pairs.get(name, {}),
            )
            for name, results in self.results.items()
        }

    def _measure_again(self) -> None:
        """The better figure stands, so that a passing disturbance names no host."""
        requests = {}
        for name, judge in self._judges().items():
            slow = [
                test
                for test, values in judge.results["values"].items()
                if test not in (NETWORK, *judge.results["troubles"])
                and judge.verdict(test, values).status != "pass"
            ]
            if slow and name not in self.failures:
                requests[name] = self._request_for(name, slow)
        for name, again in self.ask(requests, "Measuring again what looked slow").items():
            first = self.results[name]
            first["troubles"] |= {
                test: told for test, told in again["troubles"].items() if told["status"] == "fail"
            }
            for test, values in again["values"].items():
                for label, value in values.items():
                    first["values"][test][label] = max(value, first["values"][test].get(label, 0))

    def _pairable(self, endpoints: Mapping[str, Endpoint | BenchError]) -> dict[str, Endpoint]:
        """The others are told why not."""
        able = {
            name: endpoints[name]
            for name, results in self.results.items()
            if NETWORK not in results["troubles"]
        }
        paired = {name: endpoint for name, endpoint in able.items() if isinstance(endpoint, Endpoint)}
        for names in self._alike(list(paired)):
            if len(names) == 1:
                del paired[names[0]]
                able[names[0]] = _skipped("no other host with such GPUs is there to pair it with")
        for name, endpoint in able.items():
            self.results[name]["troubles"] |= {} if isinstance(endpoint, Endpoint) else {NETWORK: endpoint}
        return paired

    def _alike(self, names: list[str]) -> list[list[str]]:
        groups: dict[tuple[str, int], list[str]] = {}
        for name in names:
            groups.setdefault(gpus_of(self.results[name]), []).append(name)
        return list(groups.values())

    def _meet(self, rounds: list[list[Pair]], endpoints: Mapping[str, Endpoint], at_once: int) -> None:
        for number, pairs in enumerate(rounds, start=1):
            self._port += 1
            # Both of a pair must be asked at the same moment, and Ansible asks only so many.
            for start in range(0, len(pairs), at_once // 2):
                batch = [
                    pair
                    for pair in pairs[start : start + at_once // 2]
                    if self.failures.keys().isdisjoint(pair)
                ]
                requests = {
                    name: self._pair_request(pair, name, endpoints) for pair in batch for name in pair
                }
                replies = self.ask(requests, f"Measuring in pairs, round {number} of {len(rounds)}")
                for pair in (pair for pair in batch if all(name in replies for name in pair)):
                    self._note(pair, {name: replies[name] for name in pair})

    def _pair_request(self, pair: Pair, name: str, endpoints: Mapping[str, Endpoint]) -> BenchRequest:
        ranks, address = self.results[name]["count"], endpoints[pair[0]].address
        meeting = {
            "url": f"tcp://{f'[{address}]' if ':' in address else address}:{self._port}",
            "interface": endpoints[name].interface,
            "ranks": ranks,
            "first_rank": pair.index(name) * ranks,
            "world_size": 2 * ranks,
        }
        return self._request_for(name, [NETWORK], meeting)

    def _note(self, pair: Pair, replies: Mapping[str, BenchResults]) -> None:
        """The better of two figures stands, but an error in either attempt outranks both."""
        errors = {
            name: reply["troubles"][NETWORK]["evidence"]
            for name, reply in replies.items()
            if NETWORK in reply["troubles"]
        }
        speeds = [speed for reply in replies.values() for speed in reply["values"].get(NETWORK, {}).values()]
        for name, peer in (pair, pair[::-1]):
            known = self.results[name]["values"].setdefault(NETWORK, {})
            known[peer] = 0 if errors else max(known.get(peer, 0), min(speeds, default=0))
            # Its own first: the sound one of the two only tells that its partner has gone.
            if told := errors.get(name) or errors.get(peer):
                self._failed_pairs.setdefault(name, {})[peer] = told[0]


def _merged(schedules: list[list[list[Pair]]]) -> list[list[Pair]]:
    return [
        [pair for pairs in same_round for pair in pairs]
        for same_round in zip_longest(*schedules, fillvalue=[])
    ]


def _skipped(why: str) -> BenchError:
    return BenchError(status="skip", summary=why, evidence=[], remedy="")


def _to_node(request: BenchRequest) -> HostRequest:
    return {"action": "bench", "arguments": asdict(request)}


def bench_fleet(
    fleet: Fleet, options: BenchOptions, forks: int
) -> tuple[dict[str, Findings], dict[str, BenchResults]]:
    def ask(requests: Mapping[str, BenchRequest], activity: str) -> dict[str, BenchResults]:
        replies = fleet.ask({name: _to_node(request) for name, request in requests.items()}, activity)
        bench.failures |= fleet.failures
        return replies

    endpoints = _endpoints(fleet) if NETWORK in options.tests else {}
    bench = Bench(
        options,
        {name: fleet.inventory.hosts[name].config for name in fleet.selected},
        ask,
        dict(fleet.failures),
    )
    return bench.run(endpoints, forks), bench.results


def _endpoints(fleet: Fleet) -> dict[str, Endpoint | BenchError]:
    alone = _skipped("it has no peers among these hosts")
    endpoints: dict[str, Endpoint | BenchError] = dict.fromkeys(fleet.selected, alone)
    if len(endpoints) < 2:
        return endpoints
    fleet.probe(fleet.with_peers, lambda _: ProbeRequest())
    for name, host in hosts_of(fleet, only_looking=True).items():
        host.cluster.require_network()
        if name in host.cluster.members:
            endpoints[name] = endpoint_of(name, host.cluster, host.snapshot)
    return endpoints


def endpoint_of(name: str, cluster: Cluster, snapshot: Snapshot) -> Endpoint | BenchError:
    why, remedy = cluster.no_network, NAME_THE_NETWORK
    try:
        if interface := cluster.interface_of(name, snapshot):
            return Endpoint(cluster.peers[name]["address"], interface)
    except HostprepError as error:
        why, remedy = error.message, error.remedy
    summary = "its address for training is not known"
    return BenchError(status="unknown", summary=summary, evidence=[why] if why else [], remedy=remedy)


def bench_here(
    name: str, config: HostConfig, options: BenchOptions, progress: ProgressDisplay
) -> tuple[dict[str, Findings], dict[str, BenchResults]]:
    """Needs neither root nor Ansible."""

    def ask(requests: Mapping[str, BenchRequest], activity: str) -> dict[str, BenchResults]:
        asked = {host: _to_node(request) for host, request in requests.items()}
        with closing(progress):
            outcome = LocalTransport().run(asked, lambda host, _: progress.working(host, activity))
        bench.failures |= outcome.failures
        return outcome.replies

    bench = Bench(options, {name: config}, ask, {})
    return bench.run({name: _skipped("it takes several hosts, with -i")}, 2), bench.results
