"""Counts of active NVLinks on real layouts.

A DGX-1's V100s have one or two links to each of four others, so four of them keep 4, 4, 5 and 5 among
themselves (NVIDIA/nccl issue 671). Azure's example of a fault is a whole board with inactive links
(Azure/azhpc-diagnostics issue 73). An H800 uses eight links (deepseek-ai/DeepSeek-V3 issue 479); no source
was found on whether the driver lists the others, nor on GCP's slices.
"""

import pytest

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import run_checks
from hostprep.protocol.snapshot import Snapshot

V100 = "Tesla V100-SXM2-16GB"


@pytest.mark.parametrize(
    ("name", "links", "up", "status"),
    [
        (V100, 6, [6] * 8, "pass"),
        (V100, 6, [4, 4, 5, 5], "pass"),
        (V100, 6, [2, 2], "pass"),
        (V100, 6, [3, 3, 5, 5], "unknown"),
        (V100, 6, [6, 6, 5, 5], "fail"),
        (V100, 6, [6, 6, 6, 4, 5, 4, 5, 6], "fail"),
        (V100, 6, [5] * 8, "fail"),
        (V100, 6, [0, 3, 3, 4], "fail"),
        ("Tesla P100-SXM2-16GB", 4, [3] * 4, "pass"),
        ("NVIDIA H800", 18, [8] * 8, "pass"),
        ("NVIDIA H800", 18, [8] * 7 + [7], "fail"),
        ("NVIDIA H100 80GB HBM3", 18, [17] * 8, "fail"),
        ("NVIDIA A100 80GB PCIe", 12, [12, 12, 0, 0], "pass"),
        ("NVIDIA A100 80GB PCIe", 12, [12, 12, 12, 12, 0], "pass"),
        ("NVIDIA A100 80GB PCIe", 12, [12, 12, 8, 8], "warn"),
        ("NVIDIA H200 NVL", 18, [12, 12, 12, 0], "warn"),
    ],
)
def test_only_a_link_that_is_wired_must_be_up(name, links, up, status):
    cards = [
        {
            "index": index,
            "name": name,
            "address": None,
            "values": {"nvlinks": {"up": count, "down": list(range(count, links))}},
            "errors": {},
        }
        for index, count in enumerate(up)
    ]
    snapshot = Snapshot({"gpu_health": {"value": {"cards": cards, "complaints": []}}}, {})
    assert run_checks(snapshot, CheckPolicy(), ["gpu.nvlink"])["gpu.nvlink"].status == status
