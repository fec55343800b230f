import pytest

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.fleet import Member, compare
from hostprep.protocol.snapshot import Snapshot
from tests.node.checks.conftest import problems


def member(driver="580", kernel="6.8", gpus=8, model="0x2330", mtu=9000, rate=400, firmware="28", **more):
    sections = {
        "nvidia_module": driver,
        "kernels": {"running": kernel},
        "pci_gpus": [{"device": model}] * gpus,
        "gpu_health": {"cards": []},
        "amd_health": [],
        "rdma": {"ports": [{"state": "active", "rate": rate, "firmware": firmware}]},
        "nccl": {"interfaces": {"eth1": mtu}},
    }
    snapshot = Snapshot({name: {"value": value} for name, value in sections.items()}, {})
    return Member(snapshot, CheckPolicy(), "eth1", **{"clock": (-0.5, 0.5), "unreached": {}} | more)


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ({}, {}),
        ({"driver": "570"}, {"fleet.driver": "warn"}),
        ({"kernel": "5.15"}, {"fleet.kernel": "warn"}),
        ({"firmware": "27"}, {"fleet.firmware": "warn"}),
        ({"gpus": 7}, {"fleet.gpus": "fail"}),
        ({"rate": 200}, {"fleet.links": "warn"}),
        ({"mtu": 1500}, {"fleet.mtu": "fail"}),
        ({"clock": (-61, -60)}, {"fleet.clock": "warn"}),
        ({"clock": (-30, 40)}, {}),  # a slow login is no skew
        ({"clock": None, "unreached": None}, {"fleet.clock": "unknown", "fleet.peers": "unknown"}),
        ({"unreached": {"a": "no answer"}}, {"fleet.peers": "fail"}),
        ({"model": "0x20b0", "gpus": 4, "driver": "535"}, {}),
    ],
)
def test_only_the_odd_one_is_named(odd, expected):
    found = compare({"a": member(), "b": member(), "c": member(**odd)})
    assert [problems(each) for each in found.values()] == [{}, {}, expected]


def test_of_two_that_differ_both_are_named_but_more_gpus_are_no_fault():
    found = compare({"a": member(), "b": member(driver="570", gpus=7)})
    assert problems(found["a"]) == {"fleet.driver": "warn"}
    assert problems(found["b"]) == {"fleet.driver": "warn", "fleet.gpus": "fail"}


def test_an_edited_reading_makes_an_odd_one_and_a_missing_one_is_unknown():
    found = compare({"a": member(), "b": member(), "c": member(kernel=["6.8"])})
    assert problems(found["c"]) == {"fleet.kernel": "warn"}
    found = compare({"a": member(), "b": Member(Snapshot({}, {}), CheckPolicy())})
    assert (found["a"]["fleet.kernel"].status, found["b"]["fleet.kernel"].status) == ("skip", "unknown")
