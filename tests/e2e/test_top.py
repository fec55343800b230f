"""`top` in a real terminal, on nodes with the stand-in NVML."""

import re

import pytest

from tests.e2e.jobs import supervisor_of, wait_for_starts, write_job
from tests.e2e.terminal import in_terminal
from tests.lab import wait_until
from tests.stand_ins.gpu_node import give_gpus, set_gpus

pytestmark = pytest.mark.lab

THERMAL = 0x40


def row(screen, pattern):
    return re.search(pattern, screen, re.MULTILINE)


def test_a_node_that_is_cut_off_goes_stale_holds_nobody_up_and_comes_back(lab, operator):
    first, second = nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    for node in nodes:
        give_gpus(node, 2)
    write_job(operator, "demo", "ignore_checks: [all]\nenv: {CUDA_VISIBLE_DEVICES: '0'}")
    operator.run("job start demo/job.yaml")
    wait_for_starts(first, "/data/runs/demo", 1)
    set_gpus(first, [0], load=97, mebibytes=40960, power=612, pid=supervisor_of(first, "demo"))
    set_gpus(second, [1], load=55, celsius=91, reasons=THERMAL, pid=1)

    hosts = operator.hosts("top")
    gpu = hosts["node1"]["gpus"][0]
    assert (gpu["load"], gpu["memory_used"], gpu["power"], gpu["owner"]) == (97, 40 * 2**30, 612, "demo")
    assert [(job["name"], job["state"]) for job in hosts["node1"]["jobs"]] == [("demo", "running")]
    assert [(gpu["throttling"], gpu["owner"]) for gpu in hosts["node2"]["gpus"]] == [
        (["power cap"], None),
        (["thermal"], "root:systemd"),
    ]

    with in_terminal(operator, "top") as terminal:
        screen = terminal.wait_for(lambda screen: "4 GPUs, 2 busy, 2 idle, 1 with a fault" in screen, "all")
        assert row(screen, r"^node1 +0 █+ +97% +40.0/80 +60C +612/700 +power cap demo$")
        assert row(screen, r"^ +! GPU 1: throttled \(thermal\)$")
        assert row(screen, r"^demo +running +node1$")
        for node in nodes:
            assert len(node.run("ss -Htn state established sport = :22").stdout.splitlines()) == 1

        second.cut_link()
        screen = terminal.wait_for(lambda screen: row(screen, r"^node2 ! stale for \d+ s"), "stale")
        assert "91C" not in screen
        set_gpus(first, [1], load=42)
        terminal.wait_for(lambda screen: "42%" in screen and "1 stale" in screen, "the other node's news")
        terminal.wait_for(lambda screen: row(screen, r"^node2 ! stale for .*: \w+"), "the reason")

        second.restore_link()
        terminal.wait_for(lambda screen: "91C" in screen and "stale" not in screen, "its return")
        terminal.tmux("send-keys", "d")
        terminal.wait_for(lambda screen: row(screen, r"^node1 +97 +42 "), "a row for each node")
        terminal.tmux("send-keys", "q")
        terminal.wait_for(lambda screen: "ended with 0" in screen, "the end")
    wait_until(lambda: first.run("pgrep hostprep-top", check=False).returncode, 30, "the sampler's end")
