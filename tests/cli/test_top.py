"""What `top` draws. tests/e2e/test_top.py has it in a terminal."""

import json
import re

import pytest

from hostprep.cli.top_lines import NodeView, lines_of
from hostprep.fleet.failures import HostFailure
from hostprep.protocol.top import unread_gpu
from hostprep.wording import host_ranges

BUSY = {"load": 98, "memory_used": 71 * 2**30, "memory_total": 80 * 2**30, "temperature": 66, "power": 650}
BUSY |= {"power_limit": 700, "throttling": ["power cap"], "processes": [], "owner": "llama-70b"}


def job(name="llama-70b", state="running", **more):
    progress = {
        "step": 12000,
        "max_steps": 100000,
        "loss": 1.2345,
        "seconds_per_step": 2.5,
        "seconds_left": 2e5,
    }
    return (
        {"name": name, "state": state, "cause": None, "reason": "", "ended": None, "queue_position": 0}
        | {"spares": [], "replacements": []}
        | progress
        | more
    )


def node(name, jobs=None, **gpu):
    gpus = [unread_gpu(index) | BUSY | gpu for index in range(8)]
    return NodeView(name, {"gpus": gpus, "jobs": [job()] if jobs is None else jobs, "problems": []})


def drawn(nodes, layout, encoding="utf-8"):
    lines = lines_of(nodes, layout, 80, encoding)
    assert max(line.cell_len for line in lines) <= 80
    return [line.plain for line in lines]


@pytest.fixture
def large():
    nodes = [node(f"gpu-node-{number:02}") for number in range(1, 33)]
    nodes[30] = node("gpu-node-31", [], load=0, owner=None)
    nodes[20].sample["gpus"][3] |= {"throttling": ["thermal"], "temperature": 92, "load": 61}
    nodes[25].sample["gpus"][7] = unread_gpu(7) | {"error": "GPU is lost"}
    nodes[25].sample["gpus"][0] |= {"temperature": 87, "temperature_limit": 89}
    nodes[28].silence = 40
    return nodes


def test_32_nodes_of_8_gpus_fit_24_lines_with_what_is_wrong_first(large):
    lines = drawn(large, "groups")
    assert len(lines) < 24
    assert lines[0] == "32 nodes, 1 stale   248 GPUs, 239 busy, 8 idle, 3 with a fault"
    assert re.match(r"gpu-node-21 +98 +98 +98 +61! +98 .* 92C +5.2 +llama-70b$", lines[2])
    marked = [line.partition("! ")[2] for line in lines if " ! " in line]
    assert marked == ["GPU 3: throttled (thermal)", "GPU 0: hot", "GPU 7: GPU is lost", "stale for 40 s"]
    assert re.match(r"gpu-node-31 .* idle$", lines[8])
    assert lines[9] == "gpu-node-[01-20,22-25,27-28,30,32]"


def test_the_other_layouts_have_every_node_and_every_gpu(large):
    assert sum(line.startswith("gpu-node") for line in drawn(large, "nodes")) == 32
    assert sum("650/700" in line for line in drawn(large, "gpus")) == 31 * 8 - 1


def test_a_stale_node_shows_no_old_figure_and_its_job_is_not_said_to_run():
    silent = node("a")
    silent.failure = HostFailure("no route", unreachable=True)
    text = "\n".join(drawn([silent], "gpus"))
    assert [word for word in ("98%", "running", "s/it") if word in text] == []
    assert re.search(r"llama-70b +stale", text)


def test_what_could_not_be_read_is_neither_zero_nor_idle():
    lines = drawn([NodeView("a", {"gpus": [unread_gpu(0)], "jobs": [], "problems": []})], "gpus")
    assert (lines[0], lines[2].count("?")) == ("1 node   1 GPU", 7)


def test_a_long_sweep_is_cut_short_and_a_hosts_text_stays_text():
    jobs = [job(f"t{at}", "waiting", cause="queued", queue_position=50 - at) for at in range(40)]
    jobs.append(job("bad", "failed", reason="[bold]\x1b[2J\nout of memory"))
    lines = drawn([node("a", jobs)], "groups", "ascii")
    assert [line.split()[0] for line in lines[5:]] == ["bad", "!", "t39", "t38", "t37", "and"]
    assert lines[6] == "  ! [bold]\ufffd[2J out of memory"


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("n1 n2 n3 n7 login", "n[1-3,7], login"),
        ("n08 n09 n10 n9", "n[08-10,9]"),
        ("10.0.0.1 10.0.0.2 a1.lan a2.lan a", "10.0.0.[1-2], a[1-2].lan, a"),
        ("node1", "node1"),
    ],
)
def test_host_ranges(names, text):
    assert host_ranges(names.split()) == text


def test_without_an_inventory_it_looks_at_this_machine(hostprep):
    (host,) = json.loads(hostprep("top", "--json").stdout)["hosts"]
    assert (host["error"], host["jobs"]) == (None, [])
    assert hostprep("top").stdout.startswith("1 node")
