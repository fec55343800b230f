"""plan and doctor on 3 and 30 lab nodes, and on 100 and 1,000 saved snapshots. Needs root."""

import ipaddress
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.figures import HOSTPREP, cost_of, medians, report, seconds_for
from tests.e2e.operator import Operator
from tests.lab import Lab

MOST_SECONDS = {"plan": 6.5, "doctor": 9.5}


def on_nodes(lab, operator):
    nodes = [lab.container(f"node{number}", preinstalled=True) for number in range(1, 31)]

    def timed(command, count, env=None):
        operator.manage(*nodes[:count])
        return seconds_for(operator.run, command, status=0 if command == "plan" else None, env=env)

    operator.manage(*nodes)
    operator.run("doctor --save saved", status=None)  # which also opens the SSH connections
    for command in ("plan", "doctor"):
        took = medians(
            3,
            few=partial(timed, command, 3),
            many=partial(timed, command, 30),
            ansible=partial(timed, command, 30, {"HOSTPREP_TRANSPORT": "ansible"}),
        )
        compare(f"{command} on 3 and 30 nodes", took["few"], took["many"])
        figures = f"{took['many']:.1f} s, and {took['ansible']:.1f} s through Ansible"
        report(
            f"{command} on 30 nodes",
            figures,
            f"{MOST_SECONDS[command]} s",
            took["many"] <= MOST_SECONDS[command],
        )
    return (operator.folder / "saved/node1.json").read_text(), nodes[0].address


def on_snapshots(folder, snapshot, address):
    """One cluster, in which every host has all the others as peers."""
    for count in (100, 1000):
        (folder / str(count)).mkdir()
        for number in range(count):
            own = ipaddress.ip_address("10.64.0.10") + number
            document = json.loads(snapshot.replace(f"{address}/24", f"{own}/16").replace(address, str(own)))
            document["host"] |= {"name": f"node{number}", "position": number}
            (folder / f"{count}/node{number}.json").write_text(json.dumps(document))
    for command in (["plan"], ["plan", "--json"], ["doctor"]):
        few, many = (
            cost_of([*HOSTPREP, *command, "--from", count], (0, 1), cwd=folder) for count in ("100", "1000")
        )
        work = f"{' '.join(command)} on 100 and 1,000 snapshots"
        compare(work, few.seconds, many.seconds)
        report(
            work, f"{few.megabytes:.0f} MB and {many.megabytes:.0f} MB", "under 500 MB", many.megabytes < 500
        )


def compare(work, few, many):
    report(
        work, f"{few:.1f} s and {many:.1f} s, {many / few:.1f} times as long", "10 times", many <= 10 * few
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with Lab() as lab:
            sample = on_nodes(lab, Operator(lab, Path(scratch)))
        on_snapshots(Path(scratch), *sample)
