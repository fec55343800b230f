"""apply on one lab node, beside a playbook and a pyinfra deploy of the same items. Needs root and pyinfra."""

import itertools
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.figures import medians, report, seconds_for
from tests.e2e.operator import Operator
from tests.lab import Lab

ROUNDS = 3
PING = {"hosts": "all", "become": True, "gather_facts": False, "tasks": [{"ping": None}]}
# A container has no kernel settings or disks to manage, so open ports make up the items that a server has.
MORE_ITEMS = {"access": {"firewall": {"allow": [f"{port} from 10.8.0.0/24" for port in range(6000, 6023)]}}}


def measure(lab, operator, pyinfra, config, targets):
    folder, numbers = operator.folder, itertools.count(1)
    operator.configure(json.dumps(config))

    def fresh(preinstalled=True):
        operator.manage(node := lab.container(f"node{next(numbers)}", preinstalled=preinstalled))
        return node

    def planned():
        (host,) = operator.hosts("plan").values()
        return host["changes"]

    def hostprep(node):
        operator.manage(node)
        return seconds_for(operator.run, "apply")

    def playbook(node, name="site.yml"):
        operator.manage(node)
        command = [Path(sys.executable).with_name("ansible-playbook"), "-i", "hosts.ini", name]
        env = {"ANSIBLE_PIPELINING": "true", "LC_ALL": "C.UTF-8"}
        return seconds_for(lab.run, command, cwd=folder, env=env, check=True)

    def deploy(node):
        operator.manage(node)
        data = {
            "ssh_user": node.user,
            "ssh_known_hosts_file": lab.known_hosts,
            "ssh_key": lab.key,
        }
        command = [pyinfra, "-y", "--sudo", *(f"--data={key}={value}" for key, value in data.items())]
        return seconds_for(lab.run, [*command, node.address, "deploy.py"], cwd=folder, check=True)

    fresh(preinstalled=False)
    packages = [change["name"] for change in planned() if change["kind"] == "package"]
    fresh()
    changes = planned()
    peers.write_playbook(folder / "site.yml", packages, changes)
    peers.write_deploy(folder / "deploy.py", packages, changes)
    print(f"{len(packages)} packages and {len(peers.items_of(changes))} other items; medians of {ROUNDS}")

    first = medians(ROUNDS, ours=lambda: hostprep(fresh()), playbook=lambda: playbook(fresh()))
    compare("first apply against the playbook", first["ours"], first["playbook"], 3)

    nodes = {tool: fresh() for tool in (hostprep, playbook, deploy)}
    for tool, node in nodes.items():
        tool(node)
        if left := [change["name"] for change in planned() if change["kind"] in ("file", "user")]:
            sys.exit(f"{tool.__name__} has not brought about {left}")
    again = medians(ROUNDS, **{tool.__name__: partial(tool, node) for tool, node in nodes.items()})
    (folder / "ping.yml").write_text(json.dumps([PING]))
    floor = medians(ROUNDS, ping=partial(playbook, nodes[playbook], "ping.yml"))["ping"]
    print(f"a playbook that only pings: {floor:.2f} s")
    compare("converged apply against the playbook", again["hostprep"], again["playbook"], targets[0])
    compare("converged apply against pyinfra", again["hostprep"], again["deploy"], targets[1])


def compare(work, ours, theirs, times):
    figures = f"{ours:.2f} s and {theirs:.2f} s, {theirs / ours:.1f} times faster"
    report(work, figures, f"{times} times", theirs / ours >= times)


if __name__ == "__main__":
    program = shutil.which("pyinfra") or sys.exit("Put pyinfra on the PATH, as with `pipx install pyinfra`.")
    for config, targets in (({}, (10, 2)), (MORE_ITEMS, (16, 5))):
        with Lab() as lab, tempfile.TemporaryDirectory() as scratch:
            measure(lab, Operator(lab, Path(scratch)), program, config, targets)
