"""bench's rounds and verdicts, on stand-in hosts that answer with the speeds that a test gives them."""

import json
import os
from contextlib import nullcontext
from itertools import combinations
from types import SimpleNamespace

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from hostprep.bench.results_file import read_run, require_savable, save_run
from hostprep.bench.rounds import Bench, BenchOptions, Endpoint, endpoint_of
from hostprep.cli import bench_text
from hostprep.cli.bench import bench
from hostprep.errors import InputError
from hostprep.fleet.cluster import Cluster
from hostprep.fleet.failures import HostFailure
from hostprep.protocol.bench import no_results
from hostprep.protocol.snapshot import Snapshot
from tests.stand_ins.machine import configuration

CONFIG = configuration("")


def run(
    count,
    link=lambda pair: 200,
    matmul=lambda name, gpu: 700,
    device="GPU X",
    earlier=None,
    forks=32,
    gpus=lambda name: 8,
):
    names = [f"n{index}" for index in range(count)]

    def ask(requests, _):
        replies = {}
        for name, request in requests.items():
            replies[name] = results = no_results() | {
                "device": device,
                "count": gpus(name),
                "matrix_type": "bfloat16",
            }
            if request.meeting is None:
                results["values"]["matmul"] = {f"GPU {gpu}": matmul(name, gpu) for gpu in range(gpus(name))}
                continue
            pair = {other for other in requests if requests[other].meeting["url"] == request.meeting["url"]}
            assert (len(pair), len(requests) <= forks) == (2, True)
            if speed := link(pair):
                results["values"]["network"] = {"16 ranks": speed}
            else:
                results["troubles"]["network"] = {"status": "fail", "evidence": [f"{name} timed out"]}
        return replies

    work = Bench(
        BenchOptions(["matmul", "network"], 1, None, earlier or {}), dict.fromkeys(names, CONFIG), ask, {}
    )
    found = work.run({name: Endpoint(name, "eth0") for name in names}, forks)
    return found, work.results


def named(found):
    return {
        name: f"{verdict.status}: {verdict.summary}"
        for name, findings in found[0].items()
        for verdict in findings.values()
        if verdict.status not in ("pass", "skip")
    }


@given(st.integers(4, 40), st.data())
def test_exactly_the_slow_nodes_are_named(count, data):
    slow = {f"n{index}" for index in data.draw(st.sets(st.integers(0, count - 1), max_size=count // 4))}
    found = run(count, lambda pair: 50 if pair & slow else 200, forks=data.draw(st.sampled_from([2, 5, 32])))
    assert named(found) == dict.fromkeys(slow, "fail: it is slow with every partner")


def test_a_slow_link_names_its_ends_and_a_dead_node_only_itself():
    assert named(run(6, lambda pair: 170 if pair == {"n1", "n2"} else 200)) == {
        "n1": "warn: its link to n2 is slow or down, and others are not",
        "n2": "warn: its link to n1 is slow or down, and others are not",
    }
    assert named(run(3, lambda pair: 0 if "n1" in pair else 200)) == {
        "n1": "fail: it reaches none of its partners"
    }
    assert "a third node would tell which" in named(run(2, lambda pair: 0))["n0"]


def test_a_passing_disturbance_names_no_host_and_a_lasting_one_its_gpu():
    once, twice = iter([10]), iter([10])
    assert named(run(4, lambda pair: next(once, 200), lambda name, gpu: next(twice, 700))) == {}
    found = run(4, matmul=lambda name, gpu: 595 if (name, gpu) == ("n2", 5) else 700)
    assert named(found) == {"n2": "warn: GPU 5 has 85% of the fleet's median"}


def test_a_fleet_that_is_slow_throughout_shows_against_the_reference_or_an_earlier_run(tmp_path):
    assert set(named(run(2, matmul=lambda *_: 400, device="NVIDIA H100 80GB HBM3")).values()) == {
        "fail: GPU 0 has 63% of the reference"
    }
    assert named(run(2, matmul=lambda *_: 400, device="NVIDIA H100 PCIe")) == {}
    save_run(tmp_path / "before.json", run(4)[1])
    earlier = read_run(tmp_path / "before.json")
    assert "has 50% of the earlier run" in named(run(4, lambda pair: 100, earlier=earlier))["n3"]
    tuned, _ = run(4, matmul=lambda *_: 770, earlier=earlier)
    assert tuned["n0"]["bench.matmul"].summary == "770 TFLOPS in bfloat16; 110% of the earlier run"


@pytest.mark.parametrize(("count", "slow_count"), [(5, 2), (8, 3)])
def test_a_sound_node_among_slow_partners_is_cleared_and_hides_none_of_them(count, slow_count):
    for slow in map(set, combinations([f"n{index}" for index in range(count)], slow_count)):
        assert named(run(count, lambda pair, slow=slow: 50 if pair & slow else 200)).keys() == slow


def test_a_lone_pair_is_not_its_own_yardstick():
    found, _ = run(2, lambda pair: 0.01)
    assert found["n0"]["bench.network"].summary == "0.01 GB/s; nothing to compare it with"


def test_dead_nodes_do_not_hide_a_slow_one():
    def link(pair):
        return 0 if pair & {"n0", "n1", "n2", "n3", "n4"} else 50 if "n6" in pair else 200

    assert named(run(9, link))["n6"] == "fail: it is slow with every partner"


def test_a_pair_that_falls_short_of_an_earlier_run_is_measured_again():
    once = iter([10, 10])
    assert named(run(2, lambda pair: next(once, 200), earlier=run(2)[1])) == {}


def test_an_error_in_the_second_attempt_stands_and_each_end_tells_its_own():
    attempts = iter([170, 170, 0, 0])
    found, _ = run(6, lambda pair: next(attempts) if pair == {"n1", "n2"} else 200)
    told = {name: found[name]["bench.network"] for name in ("n1", "n2")}
    assert [(each.status, each.evidence) for each in told.values()] == [
        ("fail", ["n2: n1 timed out"]),
        ("fail", ["n1: n2 timed out"]),
    ]


def test_a_host_that_has_lost_a_gpu_does_not_pass_for_want_of_its_like():
    assert named(run(4, gpus=lambda name: 7 if name == "n2" else 8)) == {
        "n2": "warn: torch sees 7 GPUs, and its like have 8"
    }
    earlier = run(1)[1]
    assert named(run(1, gpus=lambda name: 7, earlier=earlier)) == {
        "n0": "warn: torch sees 7 GPUs, and the earlier run had 8x GPU X"
    }
    assert "sees no GPU" in named(run(1, device="CPU", gpus=lambda name: 1, earlier=earlier))["n0"]
    assert named(run(1, device="GPU Y", gpus=lambda name: 4, earlier=earlier)) == {}


@pytest.mark.parametrize(
    ("device", "has_reference"),
    [
        ("NVIDIA A100-PCIE-40GB", True),
        ("NVIDIA A100 80GB PCIe", True),
        ("NVIDIA A100-SXM4-80GB", True),
        ("NVIDIA H200", True),
        ("NVIDIA H200 NVL", False),
        ("NVIDIA GH200 480GB", False),
    ],
)
def test_references_go_by_the_names_that_the_driver_gives(device, has_reference):
    assert bool(named(run(1, matmul=lambda *_: 100, device=device))) == has_reference


def test_the_table_has_plain_figures_and_no_change_against_other_gpus(capsys):
    earlier = run(2, device="GPU Y")[1]
    bench_text.show(*run(2, matmul=lambda *_: 999.7, earlier=earlier), earlier)
    assert ["n0", "1000", "200"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_host_whose_addresses_were_not_read_is_unknown_rather_than_the_end_of_the_run():
    assert endpoint_of("n0", Cluster(["n0", "n1"]), Snapshot({}, {}))["status"] == "unknown"


@pytest.mark.parametrize(("speed", "status"), [(700, 4), (100, 1)])
def test_a_fault_outranks_the_silence_that_followed_it(monkeypatch, speed, status):
    measured = run(3, matmul=lambda name, gpu: speed if name == "n0" else 700)
    monkeypatch.setattr("hostprep.bench.rounds.bench_fleet", lambda *_: measured)
    fleet = SimpleNamespace(failures={"n0": HostFailure("it is gone", unreachable=True)})
    hosts = SimpleNamespace(
        inventory=["hosts.ini"], limit=None, forks=32, settings=dict, reach=lambda *_: nullcontext(fleet)
    )
    with pytest.raises(typer.Exit) as ended:
        bench.__wrapped__(hosts)
    assert ended.value.exit_code == status


def test_a_limit_without_an_inventory_puts_no_load_on_this_machine(hostprep):
    assert "with -i" in hostprep("bench", "--limit", "n1", "--only", "disk", status=2).stderr


@pytest.mark.parametrize(("devices", "value"), [(8, 10**400), (8, -1), (8, "700"), (None, 700)], ids=range(4))
def test_an_edited_run_is_refused_before_anything_is_measured(tmp_path, devices, value):
    measurements = [{"test": "matmul", "of": "GPU 0", "value": value}]
    host = {"name": "n0", "device": "GPU X", "devices": devices, "measurements": measurements}
    (tmp_path / "run.json").write_text(json.dumps({"version": 1, "hosts": [host]}))
    with pytest.raises(InputError, match="is not a run of bench"):
        read_run(tmp_path / "run.json")


def test_a_folder_that_is_closed_to_the_user_is_refused_before_anything_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(InputError, match="may not write"):
        require_savable(tmp_path / "run.json")
