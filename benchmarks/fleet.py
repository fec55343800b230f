"""`job status` beside a bare ssh, and `top` on 30 lab nodes of 8 stand-in GPUs. Needs root and tmux."""

import re
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.figures import medians, report, seconds_for
from tests.e2e.jobs import write_job
from tests.e2e.operator import Operator
from tests.e2e.terminal import in_terminal
from tests.lab import Lab, cgroups
from tests.stand_ins.gpu_node import give_gpus

ROUNDS, NODES, WATCHED_SECONDS = 15, 30, 60


def job_status(operator, node):
    operator.manage(node)
    write_job(operator, "one")
    operator.run("job start one/job.yaml")
    uncached = "job status -e unused=1"

    def new_connection(work, *arguments):
        node._close_ssh_masters()
        return seconds_for(work, *arguments)

    took = medians(
        ROUNDS,
        ssh=partial(new_connection, node.ssh, "true"),
        first=partial(new_connection, operator.run, "job status"),
        again=partial(seconds_for, operator.run, "job status"),
        uncached=partial(seconds_for, operator.run, uncached),
        ansible=partial(seconds_for, operator.run, uncached, env={"HOSTPREP_TRANSPORT": "ansible"}),
    )
    cases = {"again": "within a minute of the last command", "first": "on a new connection"}
    cases |= {"uncached": "with an inventory that is not cached", "ansible": "all through Ansible"}
    for case, told in cases.items():
        times = took[case] / took["ssh"]
        figures = f"{took[case]:.2f} s and {took['ssh']:.2f} s, {times:.1f} times as long"
        report(f"job status {told}, beside ssh", figures, "2.5 times", times <= 2.5)
    operator.run("job remove one")


def processor_seconds(node):
    """Of the whole node, so sshd and systemd count too."""
    usage = (cgroups.UNIFIED / node._cgroup / "cpu.stat").read_text()
    return int(re.search(r"usage_usec (\d+)", usage)[1]) / 1e6


def share_of_a_core(nodes, work):
    before, began = list(map(processor_seconds, nodes)), time.monotonic()
    work()
    return [
        (processor_seconds(node) - used) / (time.monotonic() - began)
        for node, used in zip(nodes, before, strict=True)
    ]


def top(operator, nodes):
    operator.manage(*nodes)
    for node in nodes:
        give_gpus(node, 8)
    write_job(operator, "wide", f"nodes: {len(nodes)}\nignore_checks: [all]")
    operator.run("job start wide/job.yaml")
    time.sleep(WATCHED_SECONDS / 3)
    without = share_of_a_core(nodes, partial(time.sleep, WATCHED_SECONDS))
    loads = [Path(f"/proc/{node._find_init()}/root/run/stand-in-gpu/load.1") for node in nodes]
    seen = {node.name: set() for node in nodes}

    def watch():
        """Each node's load is a clock, so the values that reach the screen count its refreshes."""
        began = time.monotonic()
        while (passed := time.monotonic() - began) < WATCHED_SECONDS:
            for path in loads:
                path.with_suffix(".new").write_text(f"{10 + int(passed)}\n")
                path.with_suffix(".new").replace(path)
            for name, load in re.findall(r"(?m)^(node\d+) +([1-9]\d)", terminal.screen()):
                seen[name].add(int(load))
            time.sleep(0.25)

    with in_terminal(operator, "top", rows=NODES + 12) as terminal:
        terminal.wait_for(lambda screen: f"{8 * len(nodes)} GPUs" in screen, "all nodes", 300)
        (own,) = psutil.Process(int(terminal.tmux("display", "-p", "#{pane_pid}"))).children()
        used = sum(own.cpu_times()[:2])
        shares = share_of_a_core(nodes, watch)
        own_share = (sum(own.cpu_times()[:2]) - used) / WATCHED_SECONDS
        masters = {
            int(pid) for pid in re.findall(r'"ssh",pid=(\d+)', operator.lab.run(["ss", "-Htnp"]).stdout)
        }
        processes = {own, *own.children(recursive=True), *map(psutil.Process, masters)}
        megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    interval = max((max(loads) - min(loads)) / (len(loads) - 1) for loads in seen.values())
    report("top's refresh on the slowest node", f"every {interval:.2f} s", "2 s", round(interval, 1) <= 2)
    most = max(share - idle for share, idle in zip(shares, without, strict=True))
    report("top on the busiest node", f"{most:.1%} of a core", "under 2%", most < 0.02)
    figures = f"{megabytes:.0f} MB in {len(processes)} processes, and {own_share:.1%} of a core"
    report("top on the controller", figures, "under 200 MB", megabytes < 200)


if __name__ == "__main__":
    with Lab() as lab, tempfile.TemporaryDirectory() as scratch:
        operator = Operator(lab, Path(scratch))
        nodes = [lab.container("node1", preinstalled=True)]
        job_status(operator, nodes[0])
        nodes += [lab.container(f"node{number}", preinstalled=True) for number in range(2, NODES + 1)]
        top(operator, nodes)
