import errno
import os
import signal
from dataclasses import replace

import pytest

from hostprep.fleet.cluster import remembered_cluster
from hostprep.node.checks.registry import run_checks
from hostprep.node.system import nfs
from hostprep.protocol.snapshot import ProbeRequest, Snapshot
from hostprep.provision.history import Rollback
from hostprep.provision.host import hosts_of
from hostprep.provision.planner import PARTS, plan_host, request_for
from hostprep.provision.topics.shared import ids
from tests.provision.plans import content, notes, wanted
from tests.stand_ins.fleet import USER, reasons, statuses
from tests.stand_ins.machine import configuration
from tests.stand_ins.nfs import NfsNode

SHARED = [part for part in PARTS if part.name.startswith("storage.shared")]
FROM_NODE1 = "storage: {shared: {server: node1}}"
FROM_FILER = "storage: {shared: {source: 'filer:/export'}}"
WITH_SCRATCH = "storage: {scratch: /data, shared: {server: node1}}"
UNIT = "/etc/systemd/system/shared.mount"


@pytest.fixture
def fleet(fleet):
    for number, name in enumerate(fleet.listed, 1):
        fleet.nodes[name] = NfsNode(fleet.folder / name, number)
    fleet.listed = ["node1", "node2"]
    fleet.configure(FROM_NODE1)
    return fleet


def apply(fleet, **options):
    return fleet.apply(parts=SHARED, **options)


def plans(fleet, parts=SHARED, limit=None):
    with fleet.command("plan", limit) as seen:
        seen.probe(seen.with_peers, lambda config: request_for(config, parts))
        return {name: plan_host(host, parts) for name, host in hosts_of(seen).items()}


def finding(node, check="disk.shared"):
    policy = configuration("training: {runs_dir: /shared/runs}").check_policy
    return run_checks(node.snapshot(ProbeRequest()), policy, [check])[check]


def break_mount(monkeypatch, node, fault):
    """Until it is mounted again."""
    real, mounted = os.statvfs, len(node.mounted)

    def statvfs(path):
        return fault() if path == node.path("/shared") and len(node.mounted) == mounted else real(path)

    monkeypatch.setattr(os, "statvfs", statvfs)
    for module in ("shared", "storage"):
        monkeypatch.setattr(f"hostprep.node.probe.{module}.DEADLINE", 1.5)


def test_one_apply_exports_to_the_peers_and_mounts_and_rollback_leaves_the_data(fleet):
    server, client = fleet["node1"], fleet["node2"]
    assert set(statuses(apply(fleet)).values()) == {"changed"}
    assert server.lines(nfs.EXPORTS)[1:] == [
        "/shared 10.0.0.2(rw,sync,no_subtree_check,root_squash,anonuid=1,anongid=1)"
    ]
    assert (server.source_at("/shared"), client.source_at("/shared")) == (None, "10.0.0.1:/shared")
    assert finding(server).summary == "node1 serves /shared to 1 peer"
    assert finding(client).status == finding(client, "disk.checkpoints").status == "pass"
    again = apply(fleet)
    assert set(statuses(again).values()) == {"unchanged"}
    assert reasons(again["node1"], "chosen") == [
        "node1 serves it, so node1 is the one node that must not be lost"
    ]

    server.put({"/shared/runs/model": "weights"})
    with fleet.command("rollback") as seen:
        Rollback.plan(seen, None, lambda *_: None).apply()
    assert client.source_at("/shared") is None
    assert not any([client.exists(UNIT), server.exists(nfs.EXPORTS), nfs.SERVER in server.active])
    assert server.text("/shared/runs/model") == "weights"


def test_the_export_follows_the_peers_under_limit_and_on_the_node_itself(fleet):
    server = fleet["node1"]
    apply(fleet)
    fleet.listed = ["node1", "node2", "node3"]
    assert "does not export it" in notes(plans(fleet, limit=["node3"])["node3"], "error")["/shared"]
    fleet["node2"].sections["addresses"] = [{"interface": "eth0", "address": "10.0.0.22/24"}]
    apply(fleet, limit=["node1"])
    assert server.exports() == ["/shared 10.0.0.22", "/shared 10.0.0.3"]

    alone = server.host(f"training: {{user: {USER}}}\n{FROM_NODE1}", SHARED, is_local=True)
    name, cluster = remembered_cluster("localhost", alone.snapshot)
    assert plan_host(replace(alone, name=name, cluster=cluster), SHARED).changes == []

    fleet.listed = ["node1", "node3"]
    apply(fleet)
    assert server.exports() == ["/shared 10.0.0.3"]


def test_another_server_takes_over_and_then_the_key_goes(fleet):
    apply(fleet)
    fleet.configure("storage: {shared: {server: node2}}")
    assert set(statuses(apply(fleet)).values()) == {"changed"}
    assert (fleet["node1"].source_at("/shared"), fleet["node2"].source_at("/shared")) == (
        "10.0.0.2:/shared",
        None,
    )
    assert nfs.SERVER not in fleet["node1"].active
    fleet.configure(FROM_FILER)
    apply(fleet)
    assert fleet["node1"].mounted == ["10.0.0.2:/shared", "filer:/export"]
    fleet.configure()
    apply(fleet)
    assert [fleet[name].source_at("/shared") for name in fleet.listed] == [None, None]


def test_a_running_job_keeps_its_folder(fleet):
    apply(fleet)
    fleet["node2"].sections["jobs"] = {"demo": {"state": "running", "output_dir": "/shared/runs/demo"}}
    fleet.configure()
    plan = plans(fleet)["node2"]
    assert (plan.changes, notes(plan, "waiting")) == (
        [],
        {"/shared": "job demo saves there, and would lose it"},
    )


def test_the_server_goes_on_serving_a_job_that_runs_only_on_other_nodes(fleet):
    apply(fleet)
    fleet["node2"].sections["jobs"] = {"demo": {"state": "running", "output_dir": "/shared/runs/demo"}}
    fleet.configure()
    assert statuses(apply(fleet, limit=["node1"])) == {"node1": "pending"}
    with fleet.command("rollback") as seen:
        Rollback.plan(seen, None, lambda *_: None).apply()
    assert (fleet["node1"].exists(nfs.EXPORTS), nfs.SERVER in fleet["node1"].active) == (True, True)
    del fleet["node2"].sections["jobs"]
    apply(fleet)
    assert (fleet["node1"].exists(nfs.EXPORTS), nfs.SERVER in fleet["node1"].active) == (False, False)


@pytest.mark.parametrize("text", [FROM_NODE1, FROM_FILER])
def test_a_clients_own_disk_does_not_pass_for_the_shared_folder(fleet, text):
    client = fleet["node2"]
    client.mount("/dev/sdb1", "/shared", "ext4", "8:17")
    parts = [*SHARED, *(part for part in PARTS if part.name in ("training.user", "storage.trim"))]
    fleet.configure(text, training="runs_dir: /shared/mine")
    report = fleet.apply(parts=parts)["node2"]
    assert "/dev/sdb1, a disk of this host's own, is mounted at /shared" in reasons(report, "error")
    assert (client.source_at("/shared"), client.names("/shared")) == ("/dev/sdb1", [])
    assert finding(client).status == "fail"


@pytest.mark.parametrize("text", [FROM_NODE1, ""])
def test_a_mount_that_someone_has_put_in_the_place_of_hostpreps_stays(fleet, text):
    apply(fleet)
    client = fleet["node2"]
    client.path(UNIT).unlink()
    client.unmount("/shared")
    client.mount("other:/vol", "/shared", "nfs4")
    fleet.configure(text)
    apply(fleet)
    assert client.source_at("/shared") == "other:/vol"


def test_doctor_fails_a_server_whose_disk_in_fstab_is_not_mounted(fleet):
    server = fleet["node1"]
    server.put({"/etc/fstab": "/dev/sdb1 /shared ext4 nofail 0 2\n"})
    server.mount("/dev/sdb1", "/shared", "ext4", "8:17")
    apply(fleet)
    assert finding(server).status == "pass"
    server.unmount("/shared")
    assert "the volume that holds it is not mounted" in finding(server).summary


@pytest.mark.parametrize(
    ("server", "address", "said"),
    [
        ("nodde1", "10.0.0.1/24", "its server nodde1 is not in the inventory"),
        ("node1", "192.168.7.1/24", "the hosts share no private subnet"),
        ("node1", None, "its server node1 did not answer"),
    ],
)
def test_a_server_that_cannot_be_had_is_named(fleet, server, address, said):
    fleet.configure(f"storage: {{shared: {{server: {server}}}}}")
    fleet["node1"].is_up = address is not None
    fleet["node1"].sections["addresses"] = [{"interface": "eth0", "address": address}]
    plan = plans(fleet)["node2"]
    assert said in notes(plan, "error")["the shared folder"]
    assert plan.changes == []


def test_a_client_mounts_over_neither_data_nor_another_mount(tmp_path):
    node = NfsNode(tmp_path, 1)
    node.put({"/shared/runs/model": "weights"})
    plan = node.plan("storage.shared.mount", FROM_FILER)
    assert (plan.changes, list(notes(plan, "error").values())) == (
        [],
        ["/shared holds data, such as /shared/runs/model, which a mount would hide"],
    )
    node.mount("other:/vol", "/shared", "nfs4")
    plan = node.plan("storage.shared.mount", FROM_FILER)
    assert (plan.changes, notes(plan, "held")) == (
        [],
        {"/shared": "other:/vol is already mounted there, and is left as it is"},
    )


def test_the_servers_data_goes_on_its_scratch_volume_or_is_not_exported(fleet):
    fleet.configure(WITH_SCRATCH)
    assert nfs.EXPORTS not in wanted(plans(fleet)["node1"], "file")
    fleet["node1"].mount("/dev/md0", "/data", "xfs", "9:0")
    plan = plans(fleet)["node1"]
    assert "What=/data/shared\n" in content(plan, UNIT)
    assert content(plan, nfs.EXPORTS).endswith(",mountpoint)\n")
    assert list(wanted(plan, "directory")) == ["/data/shared", "/data/shared/runs"]
    assert "Wants=hostprep-exports.service\n" in content(plan, f"{UNIT}.d/hostprep.conf")

    fleet["node1"].put({"/shared/model": "weights"})
    plan = plans(fleet)["node1"]
    assert UNIT not in wanted(plan, "file")
    assert "stays where it is" in notes(plan, "warning")["/shared"]

    fleet.configure("storage: {scratch: /data, shared: {server: node1, mount: /data/all}}")
    plan = plans(fleet)["node1"]
    assert content(plan, nfs.EXPORTS).endswith(",mountpoint=/data)\n")
    assert "After=data.mount\n" in content(plan, "/etc/systemd/system/hostprep-exports.service")
    assert "/etc/systemd/system/data.mount.d/hostprep.conf" in wanted(plan, "file")


def test_a_server_on_disks_that_a_stop_erases_is_warned_of(fleet):
    fleet.configure(WITH_SCRATCH)
    fleet["node1"].mount("/dev/md0", "/data", "xfs", "9:0")
    fleet["node1"].sections["ephemeral"] = {"mounts": {"/data": "a local SSD"}, "disks": {}, "volume": None}
    assert (
        "nor even stopped: the folder is on a local SSD" in notes(plans(fleet)["node1"], "warning")["/shared"]
    )


def test_a_host_with_nfs_of_its_own_keeps_its_settings(fleet):
    server = fleet["node1"]
    server.install("nfs-kernel-server")
    server.put({"/etc/exports": '"/srv/old data" \\\n  *(ro)  # fsid=0\n'})
    assert set(wanted(plans(fleet)["node1"], "file")) == {
        nfs.EXPORTS,
        "/etc/systemd/system/nfs-server.service.d/hostprep.conf",
    }
    server.put({"/etc/exports": "/srv *(ro,fsid=0)\n"})
    assert "fsid=0" in notes(plans(fleet)["node1"], "error")["the shared folder's export"]

    server.put({"/etc/exports": "", "/etc/fstab": "old:/vol /old nfs vers=3 0 0\n"})
    assert not [path for path in wanted(plans(fleet)["node1"], "file") if "rpc" in path]


def test_the_server_stays_on_for_exports_that_were_added_since(fleet):
    apply(fleet)
    fleet["node1"].put({"/etc/exports": "/srv *(ro)\n"})
    fleet.configure()
    apply(fleet)
    assert fleet["node1"].exports() == ["/srv *"]
    assert nfs.SERVER in fleet["node1"].active & fleet["node1"].enabled


def test_a_host_that_is_the_source_does_not_mount_itself(tmp_path):
    node, text = NfsNode(tmp_path, 1), "storage: {{shared: {{source: '10.0.0.1:{}'}}}}".format
    node.put({"/etc/exports": "/srv *(rw)\n/shared *(rw)\n"})
    assert node.plan("storage.shared.mount", text("/shared")).changes == []
    unit = content(node.plan("storage.shared.mount", text("/srv/team")), UNIT)
    assert "What=/srv/team\nWhere=/shared\nType=none\n" in unit


def test_parents_in_the_shared_folder_are_the_users_so_that_clients_can_write(fleet):
    fleet.configure(FROM_NODE1, training="root: /shared/team")
    parts = [*SHARED, *(part for part in PARTS if part.name == "training.user")]
    assert set(statuses(fleet.apply(parts=parts)).values()) == {"changed"}
    states = fleet["node1"].snapshot(ProbeRequest(["directory:/shared/team", "directory:/shared/team/runs"]))
    assert {states.state("directory", path)["owner"] for path in ("/shared/team", "/shared/team/runs")} == {
        USER
    }


def test_a_stale_mount_is_named_by_doctor_and_mended_by_apply(fleet, monkeypatch):
    def stale():
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    apply(fleet)
    break_mount(monkeypatch, fleet["node2"], stale)
    assert finding(fleet["node2"]).summary.startswith("/shared is stale: node1")
    assert apply(fleet)["node2"].status == "changed"
    assert finding(fleet["node2"]).status == "pass"


def test_doctor_names_a_dead_server(fleet, monkeypatch):
    server, client = fleet["node1"], fleet["node2"]
    apply(fleet)
    server.active.discard(nfs.SERVER)
    assert finding(server).summary == "node1 does not serve /shared: nfs-server.service is not running"
    client.sections["nfs_unreached"] = {"10.0.0.1": "No route to host"}
    break_mount(monkeypatch, client, signal.pause)
    assert finding(client).summary == "/shared hangs: its server node1 does not answer"
    client.unmount("/shared")
    assert finding(client).summary == "/shared is not mounted: its server node1 does not answer"


def test_a_dead_mount_costs_only_the_folders_on_it(tmp_path, monkeypatch):
    node = NfsNode(tmp_path, 1)
    node.mount("filer:/export", "/shared", "nfs4")
    node.sections.pop("space")
    break_mount(monkeypatch, node, signal.pause)
    states = node.snapshot(ProbeRequest(["directory:/shared/runs", "directory:/data"])).states
    assert "/shared did not answer" in states["directory:/shared/runs"]["error"]
    assert states["directory:/data"] == {"value": None}


def test_a_filer_that_lets_nobody_write_is_told_of(tmp_path, monkeypatch):
    node = NfsNode(tmp_path, 1)
    node.mount("filer:/export", "/shared", "nfs4")
    monkeypatch.setattr("hostprep.node.system.nfs_folders.may_write", lambda *_: False)
    plan = node.plan("storage.shared.folders", f"training: {{user: {USER}}}\n{FROM_FILER}")
    assert notes(plan, "error") == {"/shared/runs": f"filer:/export lets neither root nor {USER} write there"}
    assert wanted(plan, "directory") == {}


def new_user(fleet, **accounts):
    """What each node would run, where `accounts` have the user with that id."""
    (fleet.folder / "hostprep.yaml").write_text(f"training: {{user: learner}}\n{FROM_NODE1}")
    for name, number in accounts.items():
        account = {"uid": number, "group": "learner", "groups": ["learner"], "gids": [number]}
        fleet[name].sections["accounts"] = {"learner": account}
    plan = plans(fleet, [part for part in PARTS if part.name in ("training.user", "storage.shared.folders")])
    commands = next(change.details for change in plan["node2"].changes if change.kind == "user")
    return [" ".join(words) for words in commands.get("commands", ())], notes(plan["node2"], "warning")


def test_a_new_user_gets_ids_that_are_free_everywhere_or_the_servers(fleet):
    fleet["node1"].put({"/etc/passwd": "other:x:20000:100::/:/bin/sh\n"})
    assert new_user(fleet) == (
        ["groupadd --gid=20001 -- learner", "useradd --create-home --uid=20001 --gid=20001 -- learner"],
        {},
    )
    assert "--uid=1001 --gid=1001" in new_user(fleet, node1=1001)[0][1]

    fleet["node2"].put({"/etc/passwd": "other:x:1001:1001::/:/bin/sh\n", "/etc/group": "other:x:1001:\n"})
    commands, warnings = new_user(fleet, node1=1001)
    assert commands == []
    assert "another account has uid 1001 and gid 1001 here" in warnings["user learner"]

    assert "but uid 1002 and gid 1002 here" in new_user(fleet, node1=1001, node2=1002)[1]["user learner"]


def test_a_snapshot_from_before_the_shared_folder_is_still_judged(machine):
    host = machine.host()
    new = ("shared_folder", "nfs_use", "nfs_unreached", "taken_ids")
    old = Snapshot({name: found for name, found in host.snapshot.sections.items() if name not in new}, {})
    assert run_checks(old, host.config.check_policy, ["disk.shared"])["disk.shared"].status == "skip"
    assert ids.commands_to_create(replace(host, snapshot=old), "learner") == []


def test_doctor_passes_a_host_that_binds_its_own_source(fleet):
    server = fleet["node1"]
    fleet.configure("storage: {shared: {source: '10.0.0.1:/srv/team'}}")
    server.put({"/etc/exports": "/srv *(rw)\n"})
    apply(fleet)
    server.unmount("/shared")
    server.mount("/dev/sda1", "/shared", "ext4", "8:1")
    assert (finding(server).status, notes(plans(fleet)["node1"], "error")) == ("pass", {})
