"""doctor's findings for machines that it knows only from files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hostprep.config.loading import Settings
from hostprep.doctor import captures
from hostprep.doctor.captures.readers import KNOWN
from hostprep.errors import HostprepError, InputError
from hostprep.fleet.cluster import remembered_cluster
from hostprep.fleet.saved import config_of, read_snapshot
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.findings import NONSENSE, Findings, Verdict
from hostprep.node.checks.fleet import OTHERS, Member, compare
from hostprep.node.checks.registry import run_checks, silenced
from hostprep.protocol.snapshot import Snapshot

# Nobody pastes a hundred equal lines.
_IN_AN_EXCERPT: dict[str, float] = {"kernel.pcie.corrected": 2}
_ASK = "Ask for the whole output."


def check_files(sources: Sequence[Path], settings: Settings) -> tuple[dict[str, Findings], list[InputError]]:
    """A snapshot goes by its host's name, any other file by its own. Also returns the files' errors."""
    findings: dict[str, Findings] = {}
    members: dict[str, Member] = {}
    errors = []
    for path in dict.fromkeys(_files(sources)):
        try:
            if captures.is_snapshot(path):
                name, member = _member(path, settings)
                name = str(path) if name in findings else name
                members[name], findings[name] = member, run_checks(member.snapshot, member.policy)
            else:
                capture = captures.read_capture(path)
                found = findings[str(path)] = _of_capture(capture, settings.config.check_policy)
                if capture.is_cut and not any(each.status in ("fail", "warn") for each in found.values()):
                    errors.append(InputError(f"{path} is cut short, and what is left shows no fault", _ASK))
        except InputError as error:
            errors.append(error)
            findings[str(path)] = {"capture.complete": Verdict("unknown", "it was not read", [error.message])}
    for name, found in compare(members).items():
        # Clocks and connections can be tried only on live hosts.
        compared = {check: verdict for check, verdict in found.items() if check not in OTHERS}
        findings[name] |= silenced(compared, members[name].policy)
    return findings, errors


def _files(sources: Sequence[Path]) -> Iterator[Path]:
    for source in sources:
        inside = sorted(filter(Path.is_file, source.glob("[!.]*"))) if source.is_dir() else [source]
        if not inside:
            raise InputError(f"{source} holds no file", KNOWN)
        yield from inside


def _member(path: Path, settings: Settings) -> tuple[str, Member]:
    document = read_snapshot(path)
    snapshot, interface = Snapshot(document["sections"], document["states"]), None
    with suppress(HostprepError, *NONSENSE):
        known_as, cluster = remembered_cluster(document["host"]["name"], snapshot)
        interface = cluster.interface_of(known_as, snapshot)
    return document["host"]["name"], Member(snapshot, config_of(document, settings).check_policy, interface)


def _of_capture(capture: captures.Capture, policy: CheckPolicy) -> Findings:
    if capture.is_excerpt:
        policy = replace(policy, thresholds=_IN_AN_EXCERPT | policy.thresholds)
    findings = run_checks(capture.snapshot, policy, is_partial=True)
    gaps, kinds = list(capture.gaps), " and ".join(capture.kinds)
    if "kernel.xid" in findings and not capture.can_clear_kernel:
        findings = {
            name: v for name, v in findings.items() if v.status != "pass" or not name.startswith("kernel.")
        }
    if not (findings or gaps):
        gaps.append("it holds nothing that a check looks at")
    if gaps:
        verdict = Verdict("unknown", f"read as {kinds}, but {gaps[0]}", gaps[1:], _ASK)
    else:
        verdict = Verdict("pass", f"read as {kinds}; only what it holds is judged")
    return {"capture.complete": verdict} | findings
