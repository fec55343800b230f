"""Real boots beside stand-ins for an image's own units."""

import json

import pytest

from tests.e2e.jobs import state_of, wait_for_starts, write_job
from tests.e2e.operator import fingerprint
from tests.e2e.test_image import IMAGE, NESTED, RUNTIME
from tests.e2e.ubuntu import configure
from tests.lab import images, wait_until
from tests.stand_ins.hardware import MACHINES
from tests.stand_ins.vendor_units import AZURE, AZURE_NCCL, DOCKERS, FABRIC_MANAGERS, unit

pytestmark = [pytest.mark.lab, pytest.mark.full]

FABRIC = "/lib/systemd/system/nvidia-fabricmanager.service"


def put(node, files):
    for path, text in files.items():
        node.run(f"install -Dm755 /dev/stdin {path}", input=text)


def settings(node, path):
    return [line for line in node.run(f"cat {path}").stdout.splitlines() if not line.startswith("#")]


def test_nccls_settings_outlive_an_image_that_rewrites_them(lab, operator):
    node = lab.container("node1", preinstalled=True)
    operator.manage(node)
    put(node, AZURE | {FABRIC: unit(FABRIC_MANAGERS["archive"])})
    node.run("systemctl daemon-reload && systemctl enable --now sku-customizations")
    before = fingerprint(node, "/etc/systemd/system", "/etc/nccl.conf")
    operator.configure("network: {nccl: {NCCL_IB_TIMEOUT: '22', NCCL_IB_PCI_RELAXED_ORDERING: '0'}}")
    operator.run("apply --only network")
    whole = [*AZURE_NCCL.split(), "NCCL_DEBUG=WARN", "NCCL_IB_TIMEOUT=22"]
    node.reboot()
    assert settings(node, "/etc/nccl.conf") == whole
    operator.run("plan --check --only network")
    operator.run("rollback")
    node.reboot()
    assert fingerprint(node, "/etc/systemd/system", "/etc/nccl.conf") == before

    operator.run("apply --only network")
    write_job(operator, "demo", script="cp /etc/nccl.conf $HOSTPREP_OUTPUT_DIR/seen; exec sleep 3000")
    operator.run("job start demo/job.yaml")
    wait_for_starts(node, "/data/runs/demo", 1)
    node.reboot()
    wait_for_starts(node, "/data/runs/demo", 2)
    assert wait_until(lambda: settings(node, "/data/runs/demo/seen"), 30, "the job's copy") == whole
    node.run("systemctl restart sku-customizations")
    wait_until(lambda: settings(node, "/etc/nccl.conf") == whole, 30, "hostprep's lines")


def test_fabric_manager_may_start_last_or_from_the_images_unit(lab, operator, mirror):
    node = mirror.container(lab, "node1", MACHINES["2xH100"])
    operator.manage(node)
    configure(operator, containers=False)
    operator.run("apply --only driver --reboot")
    put(node, {"/etc/systemd/system/docker.service": unit(DOCKERS["today"])})
    put(node, {f"{FABRIC}.d/550.conf": f"[Unit]\n{FABRIC_MANAGERS['550']}\n"})
    node.run("systemctl daemon-reload && systemctl enable docker")
    operator.run("apply --only driver")
    write_job(operator, "demo")
    operator.run("job start demo/job.yaml")
    wait_for_starts(node, "/data/runs/demo", 1)
    node.reboot()
    wait_for_starts(node, "/data/runs/demo", 2)
    assert "ordering cycle" not in node.run("journalctl -b").stdout
    units = ["hostprep-gpu", "docker", "multi-user.target", "nvidia-fabricmanager", "hostprep-job@demo"]
    times = [
        int(node.run(f"systemctl show -P ActiveEnterTimestampMonotonic {name}").stdout) for name in units
    ]
    assert times[0] > 0
    assert times == sorted(times)

    # Azure takes that ordering out, starts it from its own unit, and disables it at each shutdown.
    put(node, AZURE)
    node.run(
        f"rm {FABRIC}.d/550.conf && systemctl daemon-reload && systemctl enable --now sku-customizations"
    )
    operator.run("apply --only driver")
    node.reboot()
    assert node.run("systemctl is-enabled nvidia-fabricmanager", check=False).stdout.strip() == "disabled"
    assert node.run("systemctl is-active nvidia-fabricmanager hostprep-gpu").stdout.split() == ["active"] * 2
    operator.run("plan --check --only driver")


def test_a_container_gets_the_topology_that_the_images_unit_names(lab, operator):
    archive = images.repository("bookworm", "docker.io crun", "nested-docker")
    node = lab.container("node1", preinstalled=True, binds={archive: "/srv/more"})
    operator.manage(node)
    put(node, {"/etc/docker/daemon.json": json.dumps(NESTED), "/usr/local/bin/nested": RUNTIME})
    node.run("echo 'deb [trusted=yes] file:/srv/more ./' >> /etc/apt/sources.list")
    node.run("apt-get update && apt-get install -y --no-install-recommends crun")
    put(node, AZURE | {"/opt/microsoft/ndv5-topo.xml": "<system/>\n"})
    node.run("mkdir /opt/microsoft/ndv5 && ln -s /opt/microsoft/ndv5-topo.xml /opt/microsoft/ndv5/topo.xml")
    node.run("systemctl daemon-reload && systemctl enable --now sku-customizations")
    operator.configure("containers: true")
    operator.run("apply --only containers,training,network")
    node.run(IMAGE)
    script = (
        '. /etc/nccl.conf; read line < $NCCL_TOPO_FILE; echo "$NCCL_DEBUG $line" >> $HOSTPREP_OUTPUT_DIR/seen'
    )
    write_job(
        operator, "demo", "image: lab/python\n", f"{script}; exec python3 -c 'import signal; signal.pause()'"
    )
    operator.run("job start demo/job.yaml")

    def seen():
        return node.run("cat /data/runs/demo/seen", check=False).stdout.splitlines()

    assert wait_until(seen, 60, "the first start") == ["WARN <system/>"]
    node.reboot()
    assert wait_until(lambda: seen()[1:], 60, "the second start") == ["WARN <system/>"]


def test_a_shutdown_waits_for_a_jobs_save_before_it_stops_what_the_job_needs(lab, operator):
    node = lab.container("node1", preinstalled=True)
    operator.manage(node)
    put(node, {FABRIC: unit(FABRIC_MANAGERS["550"])})
    node.run("mkdir -p /srv/disk/data /mnt/disk && ln -s /mnt/disk/data /data")
    node.run("echo '/srv/disk /mnt/disk none bind,nofail' >> /etc/fstab")
    # As a provider's volume is listed: nothing at boot waits for it, and so nothing keeps it at shutdown.
    node.run("mkdir /my-share && echo 'share /my-share tmpfs mode=777,nofail' >> /etc/fstab")
    node.run("systemctl daemon-reload && systemctl enable --now nvidia-fabricmanager && mount -a")
    operator.run("apply --only training")
    needed = "/mnt/disk /my-share nvidia-fabricmanager dbus basic.target"
    # It is not ordered against the job, so its end shows that the shutdown is under way.
    node.run("systemd-run --unit=bystander -p ExecStop='sleep 2' sleep infinity")
    save = f"while systemctl -q is-active bystander; do sleep 0.2; done; systemctl is-active {needed}"
    script = f"trap '({save}) > $HOSTPREP_OUTPUT_DIR/saved; exit 143' TERM; sleep 3000 & wait"
    write_job(operator, "demo", "checkpoints: {copy_to: /my-share/demo}\n", script)
    operator.run("job start demo/job.yaml")
    wait_for_starts(node, "/data/runs/demo", 1)
    node.reboot()
    wait_for_starts(node, "/data/runs/demo", 2)
    assert node.run("cat /srv/disk/data/runs/demo/saved").stdout.split() == ["active"] * 5
    assert state_of(node, "demo")["phase"] == "running"
