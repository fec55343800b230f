"""Against a sysfs tree in a folder: the lab's VM has no cpufreq."""

import pytest

from hostprep.fleet.cluster import Cluster
from tests.provision.plans import content, notes, wanted

CPU = "/sys/devices/system/cpu"
THP = "/sys/kernel/mm/transparent_hugepage"
GOVERNORS = [f"{CPU}/cpufreq/policy{n}/scaling_governor" for n in range(2)]
CPUFREQ = dict.fromkeys(GOVERNORS, "powersave") | {
    f"{CPU}/cpufreq/policy0/scaling_available_governors": "performance powersave"
}
NETWORK = {
    "/proc/sys/net/core/rmem_max": "212992",
    "/proc/sys/net/core/wmem_max": "2147483647",
    "/proc/sys/net/ipv4/tcp_rmem": "8192\t87380\t6291456",
}


@pytest.mark.parametrize(
    ("vendors", "text", "is_server"),
    [
        (["0x10de"], "", False),
        (["0x10de", "0x1002"], "", False),
        (["0x10de", "0x10de"], "", True),
        (["0x10de", "0x10de"], "profile: workstation", False),
    ],
)
def test_only_a_server_loses_numa_balancing(machine, vendors, text, is_server):
    for vendor in vendors:
        machine.add_gpus(1, vendor)
    expected = {"vm.swappiness": "10"} | ({"kernel.numa_balancing": "0"} if is_server else {})
    assert wanted(machine.plan("kernel", text), "sysctl") == expected


def test_peers_get_larger_buffers_but_never_smaller_ones(machine):
    machine.put(NETWORK)
    values = wanted(machine.plan("kernel", cluster=Cluster(["node1", "node2"])), "sysctl")
    assert values["net.core.rmem_max"] == "268435456"
    assert values["net.ipv4.tcp_rmem"] == "8192 131072 268435456"
    assert "net.core.wmem_max" not in values


def test_null_leaves_a_setting_alone(machine):
    assert (
        machine.plan("kernel", "kernel: {sysctl: {vm.swappiness: null}, thp: null, thp_defrag: null}").changes
        == []
    )


def test_the_governor_and_idle_limit_are_set_now_and_at_boot(machine):
    latency = f"{CPU}/cpu0/power/pm_qos_resume_latency_us"
    machine.put(CPUFREQ | {latency: "0", f"{CPU}/cpuidle/current_driver": "intel_idle"})
    plan = machine.plan("kernel", "kernel: {max_idle_latency_us: 99}")
    assert wanted(plan, "sysfs") == {
        f"{THP}/enabled": "madvise",
        f"{THP}/defrag": "defer",
        latency: "99",
        **dict.fromkeys(GOVERNORS, "performance"),
    }
    assert f"w {CPU}/cpufreq/policy*/scaling_governor - - - - performance" in content(
        plan, "/etc/tmpfiles.d/hostprep.conf"
    )


def test_what_the_host_lacks_is_not_applicable(machine):
    plan = machine.plan("kernel", "kernel: {max_idle_latency_us: 99, sysctl: {vm.nonsense: 1}}")
    assert notes(plan, "not_applicable") == {
        "vm.nonsense": "this kernel has no such setting",
        "CPU governor": "this machine has no cpufreq, like most VMs",
        "C-state limit": "this machine has no cpuidle driver",
    }


@pytest.mark.parametrize(("name", "is_later"), [("10-image.conf", False), ("99-site.conf", True)])
def test_only_a_later_sysctl_file_overrides(machine, name, is_later):
    machine.put({f"/etc/sysctl.d/{name}": "# theirs\nvm/swappiness=1\n"})
    plan = machine.plan("kernel")
    assert notes(plan, "overridden") == (
        {"vm.swappiness": f"/etc/sysctl.d/{name} sets it to 1"} if is_later else {}
    )
    assert ("vm.swappiness" in wanted(plan, "sysctl")) is not is_later


def test_tuned_is_named_and_not_fought(machine):
    profiles = {
        "/etc/tuned/active_profile": "site",
        "/etc/tuned/site/tuned.conf": "[main]\ninclude=base\n[vm]\ntransparent_hugepages=always\n",
        "/usr/lib/tuned/base/tuned.conf": "[cpu]\ngovernor=performance\n[sysctl]\nvm.swappiness=30\n",
    }
    machine.put(CPUFREQ | profiles)
    assert notes(machine.plan("kernel"), "overridden") == {}
    machine.active.add("tuned.service")
    plan = machine.plan("kernel")
    assert notes(plan, "overridden") == {
        "vm.swappiness": "tuned's profile base sets it to 30",
        "THP": "tuned's profile site sets it to always",
    }
    assert set(wanted(plan, "sysfs")) == {f"{THP}/defrag", *GOVERNORS}
