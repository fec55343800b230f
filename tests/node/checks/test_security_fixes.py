"""The check of security fixes, on lists that real apt has fetched."""

import time

import pytest

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import run_checks
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.probe.security_fixes import security_fixes
from hostprep.protocol.snapshot import ProbeRequest
from tests.stand_ins.apt_machine import AptMachine
from tests.stand_ins.archive import publish
from tests.stand_ins.packages import ABI, NEW_ABI, Package, kernels

CHECK = "stack.security_fixes"


@pytest.fixture
def node(tmp_path):
    return AptMachine(tmp_path, {})


def add_suite(node, suite, kernel, days_ago=0, more=()):
    repository = {("ubuntu", suite, "Origin: Ubuntu"): {"main": [*kernels(kernel), *more]}}
    publish(node.path("/mirror"), repository, published_at=time.time() - days_ago * 86400)
    node.put({f"/etc/apt/sources.list.d/{suite}.list": f"deb file:{node.root}/mirror/ubuntu {suite} main"})


def verdict(node):
    return run_checks(take_snapshot(node, ProbeRequest(), [security_fixes]), CheckPolicy(), [CHECK])[CHECK]


def test_a_fix_warns_however_old_the_lists_are(node):
    add_suite(node, "noble-security", NEW_ABI, days_ago=30)
    node.refresh()
    found = verdict(node)
    assert (found.status, found.remedy) == ("warn", "hostprep apply --upgrade")
    assert found.evidence[0].startswith(f"linux-image-generic: {ABI}")


def test_a_fix_that_an_upgrade_would_not_bring_has_another_remedy(node):
    add_suite(node, "noble-security", NEW_ABI)
    node.refresh()
    node.put({"/etc/apt/preferences.d/provider": "Package: *\nPin: release n=noble\nPin-Priority: 1001\n"})
    assert verdict(node).remedy.startswith("A pin in")
    node.hold("linux-image-generic")
    assert verdict(node).evidence[0].endswith("(held)")
    assert "apt-mark unhold" in verdict(node).remedy


def test_only_current_lists_without_a_fix_pass(node):
    assert verdict(node).evidence == ["apt's sources have no security archive"]
    add_suite(node, "noble-security", ABI, days_ago=30)
    assert verdict(node).evidence == ["apt has not fetched the security archive's lists"]
    node.refresh()
    assert verdict(node).evidence == ["apt's lists of the security archive are 30 days old"]

    add_suite(node, "noble-security", ABI)
    add_suite(node, "noble-updates", NEW_ABI)
    node.refresh()
    assert verdict(node).status == "pass"

    node.install("linux-image-generic-")
    assert verdict(node).status == "unknown"


def test_another_releases_security_suite_says_nothing_of_this_one(node):
    """People add it for a library that their release has dropped, such as libssl1.1."""
    add_suite(node, "focal-security", "5.4.0-216")
    node.refresh()
    assert verdict(node).evidence == ["apt's sources have no security archive"]
    add_suite(node, "focal-security", "5.4.0-216", days_ago=400)
    add_suite(node, "noble-security", ABI)
    for path in node.glob("/var/lib/apt/lists/*_*"):
        node.path(path).unlink()
    node.refresh()
    assert verdict(node).status == "pass"


def test_the_distributions_revision_of_a_vendors_release_is_no_fix(node):
    """NVIDIA's repository has Ubuntu's names, and its keyring pins them."""
    name = "libnvidia-compute-580"
    pin = "Package: *\nPin: release n=noble-security\nPin-Priority: 400\n"
    node.put({"/etc/apt/preferences.d/vendor": pin})
    node.publish(more=[Package(name, f"{at}-0ubuntu1") for at in ("580.95.05", "580.126.20")])
    add_suite(node, "noble-security", ABI, more=[Package(name, "580.126.20-0ubuntu1.24.04.1")])
    node.refresh()
    node.install(f"{name}=580.95.05-0ubuntu1")
    assert (verdict(node).status, verdict(node).remedy) == ("warn", "hostprep apply --upgrade")
    node.install(name)
    assert verdict(node).status == "pass"
