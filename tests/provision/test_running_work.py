"""What counts as work, from a /proc in a folder, and what is held back for it."""

import os

import pytest

from hostprep.protocol.changes import REBOOT, Change
from hostprep.provision.host import Intent
from hostprep.provision.resources import Plan
from hostprep.provision.running_work import spare_running_work

CHANGES = [
    Change("driver.stack", "package", "driver", None, "595", "", "stack", needs=REBOOT),
    Change("driver.stack", "file", "with the driver", None, {}, "", "stack"),
    Change("containers.nvidia", "file", "daemon.json", None, {}, "", "stack", ["docker"]),
    Change("packages.tools", "package", "sysstat", None, "installed", ""),
    Change("kernel.sysctl", "sysctl", "vm.swappiness", "60", "10", ""),
    Change("job.new", "file", "new.service", None, {}, "", "job", ["systemd"]),
]
DRIVER = {"driver", "with the driver"}


def held(machine, text="", **intent):
    plan = Plan(list(CHANGES))
    spare_running_work(machine.host(text, [], intent=Intent(**intent)), plan)
    assert bool(plan.notes) == (len([c for c in plan.changes if c.kind != "pause"]) < len(CHANGES))
    return {change.name for change in CHANGES} - {change.name for change in plan.changes}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is shown who uses the GPUs")
@pytest.mark.parametrize(
    ("name", "devices", "text", "is_work"),
    [
        ("python", ["nvidia0", "nvidia-uvm"], "", True),
        ("python", ["kfd"], "", True),
        ("blender", ["nvidia0", "nvidia-modeset", "nvidia-uvm"], "", True),
        ("Xorg", ["nvidia0"], "", False),
        ("firefox", ["nvidia0", "nvidia-modeset"], "", False),
        ("nv-fabricmanage", ["nvidia0", "nvidia-uvm"], "", False),
        ("my-long-exporte", ["nvidia0"], "driver: {expendable: my-long-exporter}", False),
    ],
)
def test_processes(machine, name, devices, text, is_work):
    machine.put({"/dev/nvidia0": "", "/proc/77/comm": name, "/proc/77/fd/0": ""})
    for number, device in enumerate(devices, start=3):
        machine.path(f"/proc/77/fd/{number}").symlink_to(f"/dev/{device}")
    assert held(machine, text) == (DRIVER if is_work else set())


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (None, {"daemon.json"}),
        ("cdi", {"daemon.json", *DRIVER}),
        ("hook", {"daemon.json", "sysstat", *DRIVER}),
    ],
)
def test_containers(machine, gpus, expected):
    machine.sections["containers"] = [{"id": "1", "name": "vllm", "gpus": gpus}]
    assert held(machine) == expected
    assert held(machine, "driver: {expendable: vllm}") == set()


@pytest.mark.parametrize(("pause_jobs", "reboot"), [(False, True), (True, False), (True, True)])
def test_a_job_is_paused_only_if_it_can_be_resumed(machine, pause_jobs, reboot):
    machine.sections["jobs"] = {"demo": {"state": "running"}}
    assert held(machine, pause_jobs=pause_jobs, reboot=reboot) == (set() if pause_jobs and reboot else DRIVER)


def test_fabric_manager_is_not_stopped_under_a_job(machine):
    machine.sections["jobs"] = {"demo": {"state": "running"}}
    plan = Plan([Change("driver.stack", "unit", "nvidia-fabricmanager.service", "active", "inactive", "")])
    spare_running_work(machine.host("", []), plan)
    assert (plan.changes, plan.notes[0].reason) == ([], "stopping Fabric Manager would break job demo")


def test_work_that_cannot_be_seen_is_not_taken_for_none(machine):
    host = machine.host("", [])
    host.snapshot.sections["containers"] = {"error": "docker did not answer"}
    plan = Plan(list(CHANGES))
    spare_running_work(host, plan)
    assert {change.name for change in plan.changes} == {"vm.swappiness", "new.service"}
    assert "docker did not answer" in plan.notes[0].reason
