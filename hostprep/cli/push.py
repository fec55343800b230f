"""`push`."""

from typing import Annotated

import typer

from hostprep.cli.exits import leave
from hostprep.cli.options import Hosts, Json, on_hosts
from hostprep.cli.terminal import err, out, print_json, say
from hostprep.errors import InputError
from hostprep.wording import counted, host_ranges, size_text

_GOES_ON = "Run the command again; it goes on where it stopped."


@on_hosts
def push(
    hosts: Hosts,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file or folder here.", show_default=False)
    ],
    destination: Annotated[
        str | None,
        typer.Argument(
            metavar="[DEST]", help="The folder to put it in. Default: training.data_dir.", show_default=False
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy a data set or model to every node, for the training user. It resumes, and deletes nothing."""
    from hostprep.cli.host_reports import failure_json, print_failures
    from hostprep.cli.progress import byte_progress
    from hostprep.fleet.push import Push
    from hostprep.fleet.push_source import Source

    found = Source.at(source, destination is not None)
    with hosts.reach("push", hosts.settings()) as fleet:
        if destination:
            host, colon, _ = destination.rpartition("@")[2].partition(":")
            if (
                destination.startswith("~")
                or ":/" in destination
                or (colon and host in fleet.inventory.hosts)
            ):
                remedy = "Give its full path on the nodes. --limit chooses among them."
                raise InputError(f"{destination} is not a folder's path", remedy)
        work = Push(fleet, found, destination, hosts.forks)
        if (total := work.prepare()) is not None:
            try:
                with byte_progress("Pushing", total) as advance:
                    work.send(advance)
            except KeyboardInterrupt:
                say(f"\nInterrupted. {_GOES_ON}", to=err)
                raise
        if as_json:
            print_json(
                hosts=[
                    {
                        "name": host,
                        "folder": each.folder,
                        "via": each.via,
                        "is_complete": each.transfer is not None,
                    }
                    | {name: getattr(each.transfer, name, 0) for name in ("files", "size", "sent")}
                    | {"error": failure_json(fleet.failures.get(host))}
                    for host, each in work.deliveries.items()
                ]
            )
        else:
            alike: dict[str, list[str]] = {}
            for host, each in work.deliveries.items():
                if done := each.transfer:
                    is_shared = sum(other.via == each.via for other in work.deliveries.values()) > 1
                    told = f"{counted(done.files, 'file')} to {each.folder}, {size_text(done.sent)} sent"
                    told = told if done.files else f"{each.folder} has all its files"
                    alike.setdefault(
                        told + (f" (shared, through {each.via})" if is_shared else ""), []
                    ).append(host)
            for told, names in alike.items():
                say((host_ranges(names), "bold"), f": {told}")
            print_failures(fleet.failures, out)
        if total is None:
            say("Nothing was sent to any host.", to=err)
        elif any(failure.unreachable for failure in fleet.failures.values()):
            say(_GOES_ON, to=err)
    leave([failure.status for failure in fleet.failures.values()])
