"""`job replace`."""

from typing import Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.job import Name
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, say

Old = Annotated[
    str,
    typer.Argument(metavar="OLD", help="The host that goes. Commas join several.", show_default=False),
]
New = Annotated[
    str,
    typer.Argument(metavar="[NEW]", help="Default: a ready spare, or else an idle host.", show_default=False),
]


@on_hosts
def replace(hosts: Hosts, name: Name, old: Old, new: New = "", as_json: Json = False) -> None:
    """Give a node's rank to another host, and go on from the last checkpoint.

    The job's code, settings and secrets come from its other hosts. If OLD answers, the job saves first.
    """
    from hostprep.cli.job_reports import report_statuses
    from hostprep.cli.job_starting import failures_of
    from hostprep.jobs.replacing import replace_nodes

    with hosts.reach("job replace", hosts.settings()) as fleet:
        made, reports, statuses = replace_nodes(fleet, name, _listed(old), _listed(new))
        failures = failures_of(reports, as_json)
        report_statuses(statuses, failures, as_json)
        if silent := [each["old"] for each in made if each["old"] in fleet.failures and not failures]:
            command = f"hostprep job remove {name} --limit {','.join(silent)}"
            say(
                (f"Should {', '.join(silent)} come back, `{command}` takes the job off it.", "yellow"), to=err
            )
        fleet.failures = failures
    leave([failure.status for failure in failures.values()])


def _listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]
