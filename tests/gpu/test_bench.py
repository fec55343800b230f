import json
import sys

import pytest

pytestmark = pytest.mark.gpu

# TFLOP/s and GB/s that any NVIDIA card lies between. A timing that does not wait for the GPU is far above.
PLAUSIBLE = {"matmul": (2, 5000), "memory": (100, 16000), "host_copy": (1, 1000)}
BENCH = ("bench", f"--python={sys.executable}", "--seconds=1")


def test_bench_measures_the_card(hostprep, is_rehearsal, record_property):
    tests = ["matmul", "memory"] if is_rehearsal else list(PLAUSIBLE)
    done = hostprep(*BENCH, f"--only={','.join([*tests, 'peer_copy'])}", "--json", status=None)
    print(done.stdout)
    (host,) = json.loads(done.stdout)["hosts"]
    found = {finding["id"].removeprefix("bench."): finding for finding in host["findings"]}
    for test, finding in found.items():
        record_property(test, f"{finding['status']}; {finding['summary']}")
    assert {found[test]["status"] for test in tests} <= {"pass", "warn"}
    assert found["peer_copy"]["status"] == "skip"  # the tests take one card
    measured = {each["test"]: each for each in host["measurements"]}
    for test in tests:
        least, most = PLAUSIBLE[test]
        assert measured[test]["of"] == ("CPU" if is_rehearsal else "GPU 0")
        assert (0 if is_rehearsal else least) < measured[test]["value"] < most


@pytest.mark.usefixtures("card_only")
def test_bench_refuses_a_card_that_is_in_use(hostprep, new_job):
    holds = "import signal, torch; kept = torch.ones(1, device='cuda'); print('holding'); signal.pause()"
    other = new_job().start("-c", holds)
    other.wait_until(lambda: "holding" in other.output)
    assert "it is busy with" in " ".join(hostprep(*BENCH, "--only=matmul", status=1).stdout.split())
