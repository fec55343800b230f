"""bench's figures, held against the fleet, an earlier run and what such machines are known to do."""

import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import Findings, Status, Verdict
from hostprep.protocol.bench import CPU, DISK_TESTS, TESTS, BenchResults
from hostprep.wording import counted

NETWORK = "network"
ByHost = Mapping[str, BenchResults]

# Floors from the health checks of Azure, OCI and DCGM; for matmul, 80% of the best shape's published speed.
_REFERENCES = {
    r"A100.SXM": {"matmul": 217, "memory": 1173, "host_copy": 21, "peer_copy": 238, "allreduce": 185},
    r"A100.*PCI[Ee]": {"matmul": 202, "memory": 1173},
    r"H100 80GB HBM3|\bH200(?! NVL)": {
        "matmul": 636,
        "memory": 1905,
        "host_copy": 48,
        "peer_copy": 335,
        "allreduce": 440,
        "network": 100,
    },
}
_WHOLE_BOARD = 8
_NEEDS_WHOLE_BOARD = ("peer_copy", "allreduce", "network")
# These depend on the server around the GPUs, so a reference from another is no ground to fail.
_OF_THE_SERVER = ("host_copy", "network")
_REMEDIES = {
    "matmul": "See doctor's gpu.slowdown and gpu.temperature, and the card's power limit.",
    "memory": "See doctor's gpu.ecc, gpu.memory and gpu.slowdown.",
    "host_copy": "See doctor's gpu.pcie; the slot may run at fewer lanes or an older generation.",
    "peer_copy": "See doctor's gpu.nvlink and host.acs.",
    "allreduce": "See doctor's gpu.nvlink and gpu.fabric.",
    "network": "See doctor's rdma and fleet checks; then have your provider look at its cables and ports.",
}
_EARLIER = "the earlier run"
_ELSEWHERE = "Look for other work on it. If there is none, show these figures to your provider."


@dataclass(frozen=True)
class Baseline:
    name: str
    value: float
    only_warns: bool = False


def figure_text(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _speed_text(test: str, value: float) -> str:
    return f"{figure_text(value)} {TESTS[test][0]}"


def gpus_of(results: BenchResults) -> tuple[str, int]:
    """Their model and number. Only hosts that agree in both are compared or paired."""
    return results["device"] or "", results["count"]


def earlier_values(test: str, results: BenchResults, earlier: BenchResults | None) -> dict[str, float]:
    """What other GPUs did is no baseline."""
    if earlier and (test in DISK_TESTS or gpus_of(earlier) == gpus_of(results)):
        return earlier["values"].get(test, {})
    return {}


def _compared_by(test: str, label: str) -> str:
    """All GPUs should be alike, and all partners; a volume only like those at its path on other hosts."""
    return label if test in DISK_TESTS else ""


def fleet_medians(fleet: ByHost) -> dict[str, dict[tuple[str, str], float]]:
    """For each host, by test and label, among hosts with the same GPUs. Of two, the faster counts."""
    samples: dict[tuple[str, int], dict[tuple[str, str], list[float]]] = {}
    for results in fleet.values():
        of_its_like = samples.setdefault(gpus_of(results), {})
        for test, values in results["values"].items():
            # A slow node drags its partners down, so each is taken at its best. A failure is no speed.
            for label, value in ({"": max(values.values())} if test == NETWORK else values).items():
                of_its_like.setdefault((test, _compared_by(test, label)), []).extend([value] if value else [])
    medians = {
        gpus: {
            (test, label): statistics.median_high(values)
            for (test, label), values in found.items()
            # Both of a pair have its figure, which must not be its own baseline.
            if len(values) > (2 if test == NETWORK else 1)
        }
        for gpus, found in samples.items()
    }
    return {name: medians[gpus_of(results)] for name, results in fleet.items()}


def short_of_gpus(fleet: ByHost, earlier: ByHost) -> dict[str, Verdict]:
    """Such a host is compared neither with its like nor with its past, and so would pass."""
    counts: dict[str, list[int]] = {}
    for model, count in map(gpus_of, fleet.values()):
        counts.setdefault(model, []).append(count)
    usual = {model: statistics.median_high(found) for model, found in counts.items()}
    verdicts = {}
    for name, results in fleet.items():
        model, count = gpus_of(results)
        had_model, had = gpus_of(earlier.get(name, results))
        if had_model not in ("", CPU) and (model == CPU or (model == had_model and count < had)):
            told = f"{_EARLIER} had {had}x {had_model}"
        elif count < usual[model]:
            told = f"its like have {usual[model]}"
        else:
            continue
        summary = f"torch sees {'no GPU' if model == CPU else counted(count, 'GPU')}, and {told}"
        remedy = "See doctor's gpu.count. If it is meant to have fewer, silence this check for it."
        verdicts[name] = Verdict("warn", summary, [], remedy)
    return verdicts


@dataclass(frozen=True)
class Judge:
    """Of one host."""

    results: BenchResults
    medians: Mapping[tuple[str, str], float]
    earlier: BenchResults | None
    policy: CheckPolicy
    failed_pairs: Mapping[str, str] = field(default_factory=dict)  # the error, by peer

    def findings(self, tests: list[str]) -> Findings:
        return {f"bench.{test}": self.verdict(test, self.results["values"].get(test, {})) for test in tests}

    def verdict(self, test: str, values: Mapping[str, float]) -> Verdict:
        error = self.results["troubles"].get(test)
        evidence = [self._line(test, label, value) for label, value in values.items()]
        shortfalls = [
            (status, label, value, base)
            for label, value in values.items()
            for base in self._baselines(test, label)
            if (status := self.status(test, value, base)) != "pass"
        ]
        if error and (error["status"] == "fail" or not shortfalls):
            return Verdict(error["status"], error["summary"], error["evidence"] + evidence, error["remedy"])
        if not values:
            return Verdict("unknown", "it was not measured")
        is_cpu = self.results["device"] == CPU and test not in DISK_TESTS
        if shortfalls:
            status, label, value, base = min(
                shortfalls, key=lambda each: (each[0] != "fail", each[2] / each[3].value)
            )
            evidence += error["evidence"] if error else []
            remedy = _ELSEWHERE if is_cpu and test != NETWORK else _REMEDIES.get(test, _ELSEWHERE)
            return Verdict(status, f"{label} has {value / base.value:.0%} of {base.name}", evidence, remedy)
        ends = dict.fromkeys(_speed_text(test, end(values.values())) for end in (min, max))
        return Verdict("pass", " to ".join(ends) + self._circumstances(test, values, is_cpu), evidence)

    def _line(self, test: str, label: str, value: float) -> str:
        against = [
            f"{value / base.value:.0%} of {base.name} ({_speed_text(test, base.value)})"
            for base in self._baselines(test, label)
        ]
        return f"{label}: {', '.join([_speed_text(test, value), *against])}"

    def _baselines(self, test: str, label: str) -> Iterator[Baseline]:
        device, count = gpus_of(self.results)
        if median := self.medians.get((test, _compared_by(test, label))):
            yield Baseline("the fleet's median", median)
        before = earlier_values(test, self.results, self.earlier)
        if value := max(before.values(), default=0) if test == NETWORK else before.get(label):
            yield Baseline(_EARLIER, value)
        known = next((speeds for pattern, speeds in _REFERENCES.items() if re.search(pattern, device)), {})
        is_comparable = "MIG" not in device and (count == _WHOLE_BOARD or test not in _NEEDS_WHOLE_BOARD)
        if test in known and is_comparable:
            yield Baseline("the reference", known[test], test in _OF_THE_SERVER)

    def status(self, test: str, value: float, base: Baseline) -> Status:
        # Disks and CPUs are shared with other work, and vary far more than a GPU.
        kind = "bench.noisy" if test in DISK_TESTS or self.results["device"] == CPU else "bench"
        percent = 100 * value / base.value
        if percent < self.policy[f"{kind}.fail_percent"] and not base.only_warns:
            return "fail"
        return "warn" if percent < self.policy[f"{kind}.warn_percent"] else "pass"

    def _circumstances(self, test: str, values: Mapping[str, float], is_cpu: bool) -> str:
        said = ""
        if is_cpu:
            said = f" on the CPU{' over gloo' if test in ('allreduce', NETWORK) else ''}, for want of a GPU"
        elif test == "matmul":
            said = f" in {self.results['matrix_type']}"
        bases = [(values[label], base) for label in values for base in self._baselines(test, label)]
        if shares := [value / base.value for value, base in bases if base.name == _EARLIER]:
            return f"{said}; {statistics.median(shares):.0%} of {_EARLIER}"
        return said if bases else f"{said}; nothing to compare it with"
