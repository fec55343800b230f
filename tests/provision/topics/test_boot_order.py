"""hostprep's units beside the vendors', as the real systemd orders them at boot."""

import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from hostprep.assets import render
from hostprep.protocol.queue import unit_lines
from tests.provision.plans import content, wanted
from tests.stand_ins.machine import configuration
from tests.stand_ins.vendor_units import (
    AZURE,
    AZURE_NCCL,
    CDI_REFRESHES,
    DOCKERS,
    FABRIC_MANAGERS,
    OTHERS,
    unit,
)

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")

UNITS = "/etc/systemd/system"
FABRIC, SETTINGS, JOB = "nvidia-fabricmanager.service", "hostprep-gpu.service", "hostprep-job@demo.service"
# How the first release ordered its units.
FIRST_SETTINGS = unit(f"After=nvidia-persistenced.service {FABRIC}\nBefore=docker.service")
FIRST_JOB = unit(
    f"After=network-online.target nvidia-persistenced.service {FABRIC} {SETTINGS} docker.service"
)


def job_unit():
    layout = SimpleNamespace(workdir="/data/jobs/demo", output_dir="/data/runs/demo", user="trainer")
    values = {"program": "/p", "environment_file": "/e", "stop_timeout": 600, "gave_up": 70, "container": "c"}
    return render(
        "hostprep-job.service.j2",
        queue_entry=unit_lines({"position": 1, "needs": ["GPU 0"]}),
        hold="/var/lib/hostprep/demo.hold",
        name="demo",
        layout=layout,
        training=configuration().training,
        **values,
    )


def install(machine, files):
    """Writes the files, and enables each unit among them."""
    for name, text in files.items():
        path = name if name.startswith("/") else f"{UNITS}/{name}"
        machine.put({path: text})
        for parent in " ".join(re.findall(r"^WantedBy=(.*)", text, re.MULTILINE)).split():
            link = machine.path(f"{UNITS}/{parent}.wants/{os.path.basename(path)}")
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(machine.path(path))


def prepare(machine, fabric, docker="today", cdi="today"):
    machine.add_gpus(1)
    vendors = {"docker.service": DOCKERS[docker], "nvidia-cdi-refresh.service": CDI_REFRESHES[cdi]}
    vendors[FABRIC] = FABRIC_MANAGERS[fabric]
    install(machine, OTHERS | {name: unit(ordering) for name, ordering in vendors.items()})


def apply(machine, part):
    install(machine, {path: state["content"] for path, state in wanted(machine.plan(part), "file").items()})


def boot(machine, *further):
    """The cycles that systemd finds, and the units that each unit waits for."""
    env = {"SYSTEMD_UNIT_PATH": f"{machine.path(UNITS)}:/lib/systemd/system", "SYSTEMD_LOG_LEVEL": "debug"}
    argv = [
        shutil.which("systemd-analyze"),
        "verify",
        "--man=no",
        "multi-user.target",
        JOB,
        SETTINGS,
        "docker.service",
        *further,
    ]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    dumps = re.split(r"-> Unit (\S+):", done.stdout)[1:]
    after = {
        name: set(re.findall(r"\sAfter: (\S+)", dump))
        for name, dump in zip(dumps[::2], dumps[1::2], strict=True)
    }
    return re.findall(r".*ordering cycle.*", done.stderr), after


@needs_systemd
@pytest.mark.parametrize(("docker", "cdi"), [("today", "today"), ("today", "late"), ("late", "today")])
@pytest.mark.parametrize("fabric", FABRIC_MANAGERS)
def test_there_is_no_cycle_and_nothing_starts_too_early(machine, fabric, docker, cdi):
    prepare(machine, fabric, docker, cdi)
    install(machine, {JOB: job_unit()})
    apply(machine, "driver.settings")
    cycles, after = boot(machine)
    assert cycles == []
    assert {FABRIC, SETTINGS, "docker.service", "basic.target"} <= after[JOB]
    assert SETTINGS in after["docker.service"]
    # One that follows Docker cannot also precede the settings.
    assert (FABRIC in after[SETTINGS]) == (fabric in ("archive", "installer"))


@needs_systemd
@pytest.mark.parametrize("point", ["/lambda/nfs/my-work", "/.hidden/50% of \\ a 'disk'", "/données"])
def test_a_job_follows_the_mount_that_holds_its_copies(machine, point):
    prepare(machine, "550")
    volumes = "hostprep-volumes@demo.service"
    text = render("hostprep-volumes.service.j2", name="demo", program="/p", folders=[f"{point}/copies"])
    install(machine, {JOB: job_unit(), volumes: text})
    apply(machine, "driver.settings")
    mount = subprocess.check_output(["systemd-escape", "--path", "--suffix=mount", point], text=True).strip()
    cycles, after = boot(machine, volumes)
    assert (cycles, volumes in after[JOB], mount in after[volumes]) == ([], True, True)


@needs_systemd
def test_apply_ends_the_cycles_of_a_job_that_is_deployed_already(machine):
    prepare(machine, "550")
    install(machine, {SETTINGS: FIRST_SETTINGS, JOB: FIRST_JOB})
    assert boot(machine)[0]
    apply(machine, "driver.settings")
    cycles, after = boot(machine)
    assert (cycles, FABRIC in after[JOB]) == ([], True)
    shutil.rmtree(machine.path(f"{UNITS}/hostprep-job@.service.d"))
    assert boot(machine)[0]


@needs_systemd
def test_fabric_manager_may_be_late_through_a_drop_in_and_another_unit(machine):
    prepare(machine, "archive")
    install(machine, {"agent.service": unit("After=docker.service"), JOB: job_unit()})
    machine.put({f"{UNITS}/{FABRIC}.d/agent.conf": "[Unit]\nAfter=agent.service\n"})
    apply(machine, "driver.settings")
    cycles, after = boot(machine)
    assert (cycles, SETTINGS in after["docker.service"]) == ([], True)


@needs_systemd
def test_a_late_fabric_manager_that_comes_after_apply_makes_no_cycle(machine):
    machine.add_gpus(1)
    install(machine, {JOB: job_unit(), "docker.service": unit(DOCKERS["today"])})
    apply(machine, "driver.settings")
    install(machine, {FABRIC: unit(FABRIC_MANAGERS["550"])})
    cycles, after = boot(machine)
    assert (cycles, FABRIC in after[JOB]) == ([], True)


@needs_systemd
@pytest.mark.parametrize(
    ("files", "writer"),
    [
        (AZURE, "sku-customizations.service"),
        ({"/var/lib/cloud/scripts/per-boot/nccl": "cp /opt/nccl.conf /etc/nccl.conf"}, "cloud-final.service"),
    ],
)
def test_a_job_waits_for_the_unit_that_rewrites_nccls_file(machine, files, writer):
    prepare(machine, "archive")
    install(machine, files | {JOB: FIRST_JOB, "/etc/nccl.conf": AZURE_NCCL})
    apply(machine, "driver.settings")
    apply(machine, "network.nccl")
    cycles, after = boot(machine)
    assert cycles == []
    assert {writer, "hostprep-nccl.service"} <= after[JOB]


@pytest.mark.parametrize(
    "script",
    [
        "cat /etc/nccl.conf",
        "echo A=1 >> /etc/nccl.conf",
        "# : > /etc/nccl.conf",
        "cp /etc/nccl.conf /tmp/",
        "rm /opt/etc/nccl.conf",
        "cp /opt/nccl.conf /etc/old/",
    ],
)
def test_a_unit_that_leaves_hostpreps_lines_needs_no_answer(machine, script):
    install(machine, {"theirs.service": unit("", command="/opt/theirs"), "/opt/theirs": script})
    plan = machine.plan("network.nccl")
    assert [change.name for change in plan.changes] == ["/etc/nccl.conf"]
    assert content(plan, "/etc/nccl.conf") == "NCCL_DEBUG=WARN\n"


@pytest.mark.parametrize(
    "script",
    [
        "rm -f /etc/nccl.conf\necho A=1 >> /etc/nccl.conf",
        "truncate -s 0 '/etc/nccl.conf'",
        "cp /opt/h100/nccl.conf /etc/",
        "echo A=1 | tee /etc/nccl.conf",
        "echo A=1 >/etc/nccl.conf",
    ],
)
def test_each_usual_way_to_replace_the_file_is_answered(machine, script):
    install(machine, {"theirs.service": unit("", command="/opt/theirs"), "/opt/theirs": script})
    assert "After=theirs.service" in content(machine.plan("network.nccl"), f"{UNITS}/hostprep-nccl.service")
