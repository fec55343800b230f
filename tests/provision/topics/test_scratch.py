import shutil
import subprocess

import pytest

from hostprep.config.loading import load_settings
from hostprep.errors import HostprepError, InputError
from hostprep.jobs.convergence import JobConvergence
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import run_checks
from hostprep.node.checks.scratch import is_mounted
from hostprep.node.system import scratch
from hostprep.node.writer.kinds import WRITABLE
from hostprep.node.writer.ledger import Ledger
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision import describe
from hostprep.provision.host import Intent
from hostprep.provision.planner import PARTS
from hostprep.provision.topics.scratch import PART
from tests.provision.plans import notes, wanted
from tests.stand_ins.disks import MachineWithDisks
from tests.stand_ins.machine import configuration
from tests.stand_ins.transport import StandInNode

KEY = "storage: {scratch: {mount: /data}}"
ROOT = "1 0 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
FORMAT = Intent(format=True)


@pytest.fixture
def machine(tmp_path):
    machine = MachineWithDisks(tmp_path)
    machine.add_disk("nvme0n1")
    machine.add_disk("nvme1n1")
    return machine


def plan_of(machine, text=KEY, intent=FORMAT):
    return machine.plan("storage.scratch", text, intent=intent)


def volume_of(plan):
    return wanted(plan, "volume").get("scratch")


def serials(plan):
    return [disk["serial"] for disk in (volume_of(plan) or {"disks": []})["disks"]]


def told(plan, kind):
    return " ".join(f"{n.subject}: {n.reason} {n.remedy}" for n in plan.notes if n.kind == kind)


def finished(machine, mounted=True):
    """The node as a format of nvme0n1 alone leaves it."""
    plan = plan_of(machine, "storage: {scratch: {disks: nvme0n1}}")
    volume = volume_of(plan)
    scratch.save(machine, volume, is_finished=True)
    machine.make_swap("nvme0n1", volume["uuid"])
    machine.path("/dev/disk/by-uuid").mkdir(parents=True)
    machine.path(scratch.device_link(volume)).symlink_to("../../nvme0n1")
    machine.put({"/etc/fstab": wanted(plan, "fstab_entry")["/data"] + "\n"})
    if mounted:
        machine.put({"/proc/self/mountinfo": ROOT + "2 1 259:0 / /data rw,noatime - xfs /dev/nvme0n1 rw\n"})
    return volume


def handed_back_blank(machine):
    volume = finished(machine, mounted=False)
    machine.write_at("nvme0n1", 0, bytes(1 << 16))
    machine.path(scratch.device_link(volume)).unlink()
    return volume


def changes(plan):
    return {change.kind for change in plan.changes} - {"package"}


def test_with_the_key_and_the_flag_the_plan_lists_each_disk(machine):
    plan = plan_of(machine)
    (change,) = [change for change in plan.changes if change.kind == "volume"]
    assert [describe.one_line(change), *describe.diff(change)] == [
        "scratch volume: absent -> xfs on RAID 0 of 2 disks",
        "-format nvme0n1 (Fast Disk, serial S0, 400 MiB)",
        "-format nvme1n1 (Fast Disk, serial S1, 400 MiB)",
    ]
    assert wanted(plan, "fstab_entry") == {
        "/data": f"UUID={change.after['uuid']} /data xfs noatime,nofail,x-hostprep 0 0"
    }
    assert [c.kind for c in plan.changes] == ["package", "package", "volume", "fstab_entry", "mounted"]
    assert volume_of(plan_of(machine)) == change.after


def test_the_key_alone_changes_nothing_and_keeps_the_folders_off_the_root_disk(machine):
    plan = plan_of(machine, intent=Intent())
    assert plan.changes == []
    assert "nvme0n1 (Fast Disk, serial S0, 400 MiB), nvme1n1 (Fast" in notes(plan, "waiting")["/data"]
    assert wanted(machine.plan("training.user", KEY), "directory") == {}


def test_the_flag_alone_gives_the_lines_to_add(machine):
    plan = machine.plan("storage", intent=FORMAT)
    assert volume_of(plan) is None
    lines = told(plan, "warning").split("`")[1]
    assert serials(plan_of(machine, lines)) == ["S0", "S1"]


def test_those_lines_are_not_offered_for_disks_with_data(machine):
    for name in ("nvme0n1", "nvme1n1"):
        machine.make_swap(name)
    assert "Mount one at /data yourself" in told(machine.plan("storage"), "warning")


MBR = bytes(446) + bytes.fromhex("00202100830000000008000000080000") + bytes(48) + b"\x55\xaa"
OBSTACLES = {
    "the signature of swap": lambda m: m.make_swap("nvme0n1"),
    "the signature of dos": lambda m: m.write_at("nvme0n1", 0, MBR),
    "has partitions": lambda m: m.put({"/sys/block/nvme0n1/nvme0n1p1/partition": "1"}),
    "part of dm-0": lambda m: m.put({"/sys/block/nvme0n1/holders/dm-0": ""}),
    "mounted at /x": lambda m: m.put({"/proc/self/mountinfo": ROOT + "2 1 259:0 / /x rw - xfs none rw\n"}),
    "/proc/swaps names it": lambda m: m.put({"/proc/swaps": "Filename\n/dev/nvme0n1 partition 1 0 -2\n"}),
    "/etc/fstab names it": lambda m: m.put({"/etc/fstab": "/dev/nvme0n1 /mnt auto nofail\n"}),
    "/etc/crypttab names it": lambda m: m.put({"/etc/crypttab": "swap /dev/nvme0n1 /dev/urandom swap\n"}),
    "read-only": lambda m: m.put({"/sys/block/nvme0n1/ro": "1"}),
    "zoned": lambda m: m.put({"/sys/block/nvme0n1/queue/zoned": "host-managed"}),
    "cannot be read": lambda m: m.path("/dev/nvme0n1").unlink(),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_disk_that_is_not_free_is_never_taken_even_by_name_or_by_an_earlier_plan(machine, reason):
    earlier = volume_of(plan_of(machine))
    OBSTACLES[reason](machine)
    plan = plan_of(machine)
    assert serials(plan) == ["S1"]
    assert reason in told(plan, "held")

    by_name = plan_of(machine, "storage: {scratch: {disks: [/dev/nvme0n1, S1]}}")
    assert by_name.changes == []
    assert reason in told(by_name, "unknown" if reason == "cannot be read" else "error")

    with pytest.raises(HostprepError, match=f"nvme0n1 was not formatted: .*{reason}"):
        WRITABLE["volume"].write(machine, "scratch", earlier)
    assert scratch.load(machine) is None


def test_the_node_refuses_another_disk_under_the_planned_name(machine):
    earlier = volume_of(plan_of(machine))
    machine.put({"/sys/block/nvme1n1/device/serial": "other"})
    with pytest.raises(HostprepError, match="serial S1, 400 MiB is not there as planned"):
        WRITABLE["volume"].write(machine, "scratch", earlier)


@pytest.mark.parametrize("offset", [0, 1 << 20, 200 << 20, (400 << 20) - 4])
def test_bytes_without_a_signature_are_taken_only_by_name(machine, offset):
    machine.write_at("nvme0n1", offset, b"data")
    assert serials(plan_of(machine)) == ["S1"]
    assert serials(plan_of(machine, "storage: {scratch: {disks: [S0, S1]}}")) == ["S0", "S1"]


def test_only_local_nvme_is_taken_unasked(machine):
    machine.add_disk("nvme2n1", transport="tcp")
    machine.add_disk("sdb")
    assert serials(plan_of(machine)) == ["S0", "S1"]
    machine.path("/dev/disk/by-id").mkdir(parents=True)
    machine.path("/dev/disk/by-id/ata-x").symlink_to("../../sdb")
    assert serials(plan_of(machine, "storage: {scratch: {disks: [/dev/disk/by-id/ata-x, sdb]}}")) == ["S3"]


def test_a_disk_that_lasts_is_not_striped_with_those_that_a_stop_erases(machine):
    machine.add_disk("nvme2n1", model="Amazon EC2 NVMe Instance Storage")
    plan = plan_of(machine)
    assert serials(plan) == ["S2"]
    assert "outlasts a stop" in told(plan, "held")


def test_two_paths_to_one_disk_are_refused(machine):
    machine.add_disk("nvme2n1", serial="S0")
    assert "may be two paths to one disk" in told(plan_of(machine), "error")


def test_an_unknown_name_lists_the_disks(machine):
    plan = plan_of(machine, "storage: {scratch: {disks: [/dev/nvme0n1p1]}}")
    assert "no whole disk /dev/nvme0n1p1 It has nvme0n1 (Fast Disk, serial S0" in told(plan, "error")


def test_nothing_is_formatted_for_a_folder_that_holds_data(machine):
    machine.path("/data/runs/empty").mkdir(parents=True)
    assert serials(plan_of(machine)) == ["S0", "S1"]
    machine.put({"/data/runs/empty/.model": ""})
    plan = plan_of(machine)
    assert plan.changes == []
    assert "/data holds data, such as /data/runs/empty/.model" in told(plan, "error")
    with pytest.raises(HostprepError, match="holds data"):
        WRITABLE["mounted"].write(machine, "/data", "mounted")
    assert machine.exists("/data/runs/empty/.model")


@pytest.mark.parametrize(
    ("moment", "content", "kept"),
    [("exists", {"/data/model": ""}, True), ("exists", {}, True), ("run", {}, False)],
)
def test_systemd_may_mount_the_volume_first(machine, monkeypatch, moment, content, kept):
    finished(machine, mounted=False)
    machine.path("/data/runs").mkdir(parents=True)
    usual = machine.exists

    def mount_it(*argv, **_):
        if argv[0] in ("/data", "mount"):
            machine.put(
                {"/proc/self/mountinfo": ROOT + "2 1 259:0 / /data rw - xfs /dev/nvme0n1 rw\n"} | content
            )
        return subprocess.CompletedProcess(argv, 32, "", "already mounted") if argv[1:] else usual(*argv)

    monkeypatch.setattr(machine, moment, mount_it)
    WRITABLE["mounted"].write(machine, "/data", "mounted")
    assert machine.path("/data/runs").exists() == kept


@pytest.mark.parametrize(
    ("files", "kind", "reason"),
    [
        ({"/proc/self/mountinfo": ROOT + "2 1 8:17 / /data rw - xfs /dev/sdb1 rw\n"}, "held", "/dev/sdb1"),
        ({"/proc/self/mountinfo": ROOT + "2 1 0:9 / /data/x rw - nfs f:/x rw\n"}, "error", "/data/x"),
        ({"/etc/fstab": "UUID=1 /data/ xfs nofail 0 2\n"}, "error", "gives it to UUID=1"),
    ],
)
def test_someone_elses_mount_is_left(machine, files, kind, reason):
    machine.put(files)
    plan = plan_of(machine)
    assert plan.changes == []
    assert reason in told(plan, kind)


def test_a_link_is_no_mount_point(machine):
    machine.path("/srv").mkdir()
    machine.path("/data").symlink_to("srv")
    assert "/data is a link to /srv" in told(plan_of(machine), "error")


def test_a_space_in_the_mount_point_stays_in_its_field(machine):
    plan = plan_of(machine, "storage: {scratch: {mount: /my data}}")
    line = wanted(plan, "fstab_entry")["/my data"]
    assert line.split()[1] == r"/my\040data"
    assert "Set training.root" in told(plan, "warning")
    machine.put({"/etc/fstab": "# no end of line"})
    WRITABLE["fstab_entry"].write(machine, "/my data", line)
    assert machine.lines("/etc/fstab") == ["# no end of line", line]
    assert WRITABLE["fstab_entry"].read(machine, "/my data") == line


def test_a_volume_is_never_formatted_again_grown_or_moved(machine):
    finished(machine)
    plan = plan_of(machine, "storage: {scratch: {filesystem: ext4}}")
    assert changes(plan) == set()
    assert "stays xfs" in told(plan, "held")
    assert "nvme1n1 (Fast Disk, serial S1, 400 MiB): it is empty" in told(plan, "held")
    moved = plan_of(machine, "storage: {scratch: /fast}")
    assert moved.changes == []
    assert "it is at /data" in told(moved, "error")


def test_an_unmounted_volume_is_mounted_without_the_flag_and_keeps_added_options(machine):
    finished(machine, mounted=False)
    machine.put({"/etc/fstab": machine.text("/etc/fstab").replace("nofail", "nofail,prjquota")})
    assert changes(plan_of(machine, intent=Intent())) == {"mounted"}


def test_blank_disks_need_the_flag_again_and_get_a_new_uuid(machine):
    earlier = handed_back_blank(machine)
    plan = plan_of(machine, intent=Intent())
    assert plan.changes == []
    assert "its volume is gone" in told(plan, "waiting")
    plan = plan_of(machine)
    assert volume_of(plan)["uuid"] != earlier["uuid"]
    assert volume_of(plan)["uuid"] in wanted(plan, "fstab_entry")["/data"]


def test_what_is_left_of_an_array_is_not_formatted(machine):
    volume = volume_of(plan_of(machine))
    scratch.save(machine, volume, is_finished=True)
    machine.make_swap("nvme0n1", scratch.uuid_on_disks(volume))
    plan = plan_of(machine)
    assert plan.changes == []
    assert "has lost Fast Disk, serial S1" in told(plan, "error")


def test_an_unfinished_format_goes_on_without_the_flag_only_over_what_it_wrote(machine):
    volume = volume_of(plan_of(machine))
    scratch.save(machine, volume, is_finished=False)
    machine.make_swap("nvme0n1", scratch.uuid_on_disks(volume))
    assert volume_of(plan_of(machine, intent=Intent())) == volume
    assert plan_of(machine, "storage: {scratch: {disks: S0}}").changes == []
    machine.write_at("nvme1n1", 0, b"data")
    assert plan_of(machine, intent=Intent()).changes == []
    assert volume_of(plan_of(machine)) == volume | {"overwrites": [volume["disks"][1]["id"]]}
    machine.make_swap("nvme1n1")
    assert plan_of(machine).changes == []


def test_too_little_for_xfs_is_said_before_anything_is_written(tmp_path):
    machine = MachineWithDisks(tmp_path)
    machine.add_disk("nvme0n1", size=256 << 20)
    assert "too small for XFS" in told(plan_of(machine), "error")
    assert wanted(plan_of(machine, "storage: {scratch: {filesystem: ext4}}"), "package") == {
        "e2fsprogs": "installed"
    }


def test_a_host_without_an_empty_disk_fails_instead_of_using_its_root_disk(machine):
    shutil.rmtree(machine.path("/sys/block"))
    assert notes(plan_of(machine), "error") == {"/data": "this host has no empty NVMe disk"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scratch: {disks: []}", "the list is empty"),
        ("scratch: {mount: /}", "belongs to the system"),
        ("scratch: {mount: /usr/local/../data}", "belongs to the system"),
        (r'scratch: "/my\u00a0data"', "cannot be printed"),
        (r'scratch: "/my\u2028data"', "cannot be printed"),
        (r"shared: {source: 'filer:/a\'}", "has a backslash"),
        ("scratch: data", "not an absolute path"),
        ("scratch: true, mounts: {/data: ro}", "cannot be read-only"),
        ("shared: {mount: /shared}", "either `server`"),
        ("shared: {source: /export}", "filer:/export"),
        ("scratch: /shared/x, shared: {server: a}", "under the shared folder"),
    ],
)
def test_bad_keys_are_named(text, message):
    with pytest.raises(InputError, match=message):
        configuration(f"storage: {{{text}}}")


@pytest.mark.parametrize(
    ("prepare", "status", "summary"),
    [
        (finished, "pass", "/data is mounted from 1 disk"),
        (lambda m: finished(m, mounted=False), "fail", "the scratch volume is not mounted at /data"),
        (handed_back_blank, "fail", "the scratch volume of /data is gone"),
        (
            lambda m: (finished(m), m.put({"/sys/block/nvme0n1/md/array_state": "broken"})),
            "fail",
            "the RAID 0 of /data has lost a disk",
        ),
        (
            lambda m: scratch.save(m, volume_of(plan_of(m)), is_finished=False),
            "fail",
            "the scratch volume's format was cut short",
        ),
    ],
)
def test_doctor_names_what_became_of_the_volume(machine, prepare, status, summary):
    prepare(machine)
    verdict = is_mounted(machine.snapshot(ProbeRequest()), CheckPolicy())
    assert (verdict.status, verdict.summary) == (status, summary)


def test_a_snapshot_of_an_earlier_release_has_no_volume_to_doubt(machine):
    snapshot = machine.snapshot(ProbeRequest())
    del snapshot.sections["scratch_volume"], snapshot.sections["block_disks"]
    assert run_checks(snapshot, CheckPolicy(), ["disk.scratch"])["disk.scratch"].status == "skip"


def test_a_multipath_disk_counts_once_and_is_local_by_its_controller(machine):
    machine.add_multipath_disk(2)
    machine.add_multipath_disk(3, transport="rdma")
    assert serials(plan_of(machine)) == ["S0", "S1", "S2"]


def test_bytes_that_arrive_after_the_plan_are_left_by_the_node(machine):
    machine.write_at("nvme0n1", 0, b"old")
    earlier = volume_of(plan_of(machine, "storage: {scratch: {disks: [S0, S1]}}"))
    machine.write_at("nvme1n1", 0, b"new")
    with pytest.raises(HostprepError, match="nvme1n1 was not formatted: it is no longer blank"):
        WRITABLE["volume"].write(machine, "scratch", earlier)
    assert scratch.load(machine) is None


def test_a_volume_that_has_lost_only_its_signature_is_taken_only_by_name(machine):
    handed_back_blank(machine)
    machine.write_at("nvme0n1", 1 << 20, b"checkpoint")
    assert serials(plan_of(machine)) == ["S1"]
    assert serials(plan_of(machine, "storage: {scratch: {disks: S0}}")) == ["S0"]


def test_disks_that_cannot_be_read_are_not_said_to_be_missing(machine):
    for name in ("nvme0n1", "nvme1n1"):
        machine.path(f"/dev/{name}").unlink()
    plan = plan_of(machine)
    assert (notes(plan, "error"), plan.changes) == ({}, [])
    assert "cannot be read" in told(plan, "unknown")


def test_an_unfinished_volume_that_someone_has_mounted_is_said_to_be_so(machine):
    scratch.save(machine, finished(machine), is_finished=False)
    assert "is not free: it is mounted at /data" in told(plan_of(machine), "error")


def test_a_format_that_fails_goes_on_with_another_file_system(machine):
    volume = volume_of(plan_of(machine))
    scratch.save(machine, volume, is_finished=False)
    plan = plan_of(machine, "storage: {scratch: {filesystem: ext4}}")
    assert volume_of(plan) == volume | {"filesystem": "ext4"}
    assert wanted(plan, "fstab_entry")["/data"].split()[2] == "ext4"


def test_a_volume_that_has_lost_a_disk_while_mounted_fails_the_plan(machine):
    volume = finished(machine)
    machine.put({"/sys/block/nvme0n1/md/array_state": "broken"})
    assert "has lost a disk" in told(plan_of(machine), "error")
    machine.path(scratch.device_link(volume)).unlink()
    assert "gives it to the scratch volume, which is gone" in told(plan_of(machine), "error")


def test_another_mount_point_unmounts_nothing_at_the_first(machine):
    finished(machine)
    owned = {"part": PART.name, "original": None, "written": "mounted", "stage": "main", "reloads": []}
    Ledger({"mounted:/data": owned}).save(machine)
    machine.put({"/etc/fstab": "", "/proc/self/mountinfo": ROOT + "2 1 8:17 / /data rw - xfs /dev/sdb1 rw\n"})
    plan = plan_of(machine, "storage: {scratch: /fast}")
    assert [change.name for change in plan.changes if change.kind == "mounted"] == ["/fast"]


class NodeWithDisks(StandInNode, MachineWithDisks):
    """Notes where it would begin to format, and fails there."""

    def run(self, *argv, timeout=30):
        if argv[0] in ("mdadm", "mkfs.xfs"):
            self.events.append(argv[0])
            return subprocess.CompletedProcess(argv, 1, "", "")
        return super().run(*argv, timeout=timeout)


@pytest.mark.parametrize("is_added", [False, True])
def test_a_disk_that_the_confirmed_plan_did_not_list_is_not_formatted(fleet, is_added):
    fleet.listed = ["node1", "node2"]
    node = fleet.nodes["node2"] = NodeWithDisks(fleet.folder / "node2", 2)
    node.add_disk("nvme0n1")
    fleet["node1"].put({"/proc/self/mountinfo": ROOT + "2 1 8:17 / /data rw - xfs /dev/sdb1 rw\n"})
    fleet.configure(KEY)
    with fleet.command("apply") as seen:
        work = JobConvergence(seen, [part for part in PARTS if part.topic == "storage"], [], may_format=True)
        work.look()
        if is_added:
            node.add_disk("nvme1n1")
        work.apply(serial=1)
    assert node.events == ([] if is_added else ["mkfs.xfs"])
    assert ("other disks than" in told(work.reports["node2"].plan, "waiting")) == is_added


@pytest.mark.parametrize(
    ("common", "own", "expected"),
    [
        ("/fast", {"disks": ["S1"]}, ("/fast", ["S1"])),
        ("{disks: S1}", "/fast", ("/fast", ["S1"])),
        ("true", {"disks": ["S1"]}, ("/data", ["S1"])),
        ("false", {"disks": ["S1"]}, ("/data", ["S1"])),
        ("{mount: /fast, disks: S1}", True, ("/fast", ["S1"])),
        ("/fast", True, ("/fast", [])),
        ("false", True, ("/data", [])),
        ("/fast", False, None),
    ],
)
def test_the_inventory_changes_only_the_keys_that_it_names(tmp_path, common, own, expected):
    (tmp_path / "c.yaml").write_text(f"storage: {{scratch: {common}, shared: false}}")
    variables = {"hostprep_storage": {"scratch": own, "shared": {"server": "a"}}}
    storage = load_settings(tmp_path / "c.yaml").for_host(variables, str).storage
    assert (storage.scratch and (storage.scratch.mount, storage.scratch.disks)) == expected
    assert storage.shared.server == "a"
