"""What the reports of all commands on hosts have in common: the failures, and the shape of the JSON."""

from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console

from hostprep.cli.terminal import print_json, say
from hostprep.fleet.failures import HostFailure
from hostprep.wording import some_of


def print_failures(failures: dict[str, HostFailure], to: Console) -> None:
    holders: dict[HostFailure, list[str]] = {}
    for name, failure in failures.items():
        holders.setdefault(failure, []).append(name)
    for failure, names in holders.items():
        say((some_of(names, 12), "bold"), (f" {failure.status}: ", "red"), failure.message, to=to)
        if failure.remedy:
            say(failure.remedy, indent=2, to=to)


def failure_json(failure: HostFailure | None) -> dict[str, str] | None:
    return {"message": failure.message, "remedy": failure.remedy} if failure else None


def print_hosts_json(
    found: Mapping[str, Any], failures: Mapping[str, HostFailure], fields: Callable[[Any], dict[str, Any]]
) -> None:
    """`fields` gets None for a host that gave no answer."""
    print_json(
        hosts=[
            {"name": host, **fields(found.get(host)), "error": failure_json(failures.get(host))}
            for host in dict.fromkeys([*found, *failures])
        ]
    )
