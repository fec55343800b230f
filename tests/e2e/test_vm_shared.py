"""The shared folder on real NFS between two virtual machines. Each test goes on from the one before."""

import pytest

from tests.e2e.jobs import wait_for_phase, write_job
from tests.e2e.operator import Operator, findings
from tests.lab import Lab
from tests.lab.processes import wait_until

pytestmark = [pytest.mark.vm, pytest.mark.full]

ONLY = "--only storage,network,training"
CONFIGURATION = """
storage: {scratch: {mount: /data}, shared: {mount: /shared, server: node1}}
access: {fail2ban: false, confirm_within: 10m}
"""
OUTSIDER = "10.77.1.250"
LEFT_BEHIND = "-name '*shared*' -o -name '*exports*' -o -name nfs-server.service"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Lab() as lab:
        site = Operator(lab, tmp_path_factory.mktemp("site"))
        site.server = lab.vm("node1", networks=("cluster",), disks=[1 << 30], memory_mib=1024)
        site.client = lab.vm("node2", networks=("cluster",), disks=[], memory_mib=1024)
        site.manage(site.server, site.client, ansible_ssh_timeout=60)
        site.write("host_vars/node2.yml", "hostprep_storage: {scratch: false}")
        site.configure(CONFIGURATION)
        site.client.run("useradd takes-the-next-uid")
        site.run(f"apply {ONLY} --format --yes", timeout=1800)
        yield site


def said(node, command):
    return node.run(command).stdout.strip()


def mounted(node):
    """From the table, since the folder itself may hang."""
    return said(node, "awk '$2 == \"/shared\" {print $1, $3, $4}' /proc/mounts")


def ranks_started(server):
    return set(server.run("cat /data/shared/runs/pair/starts", check=False).stdout.split())


def shared_finding(site, node):
    return findings(site.hosts(f"doctor --only storage --limit {node.name}", None)[node.name])["disk.shared"]


def test_one_apply_shares_a_folder_on_the_scratch_volume(site):
    server, client = site.server, site.client
    assert {host["status"] for host in site.hosts(f"apply {ONLY} --yes").values()} == {"unchanged"}
    assert said(server, "id trainer") == said(client, "id trainer")
    source, fstype, options = mounted(client).split()
    assert (source, fstype) == (f"{server.address}:/shared", "nfs4")
    assert {"hard", "nconnect=8", "lookupcache=pos"} <= set(options.split(","))
    assert said(client, "cat /sys/class/bdi/$(mountpoint -d /shared)/read_ahead_kb") == "15360"
    client.run("runuser -u trainer -- sh -c 'echo weights > /shared/runs/model'; touch /shared/runs/roots")
    assert said(server, "cd /data/shared/runs; cat model; stat -c %U model roots").split() == [
        "weights",
        "trainer",
        "trainer",
    ]


def test_only_nfs_4_listens(site):
    def ports(node):
        return set(
            said(node, "ss -Hlntu | awk '$5 !~ /^127|^.::1/ {sub(/.*:/, \"\", $5); print $5}'").split()
        )

    assert (ports(site.server), ports(site.client) & {"111", "2049"}) == ({"22", "2049"}, set())
    assert "-3" in said(site.server, "cat /proc/fs/nfsd/versions").split()


def test_an_outsider_cannot_mount_although_no_firewall_is_on(site):
    server, client = site.server, site.client
    mount = f"mount -t nfs4 -o retry=0 {server.address}:/shared /mnt"
    client.run(
        f"umount /shared && ip address add {OUTSIDER}/32 dev eth0"
        f" && ip route add {server.address} dev eth0 src {OUTSIDER}"
    )
    refused = client.run(mount, check=False)
    client.run(f"ip address delete {OUTSIDER}/32 dev eth0")
    assert refused.returncode != 0
    assert any(why in refused.stderr for why in ("access denied", "No such file", "not permitted"))
    client.run(f"{mount} && umount /mnt && systemctl start shared.mount")


def test_the_firewall_lets_the_peer_in(site):
    site.run("apply --only access --yes", timeout=1800)
    assert "Status: active" in said(site.server, "ufw status")
    site.client.run("umount /shared && systemctl start shared.mount")
    assert said(site.client, "cat /shared/runs/model") == "weights"


def test_a_client_copies_its_results_to_the_shared_folder(site):
    more = "hosts: [node2]\nignore_checks: [all]\ncheckpoints: {copy_to: /shared/copies}\n"
    write_job(site, "solo", more, script="echo trained > $HOSTPREP_OUTPUT_DIR/model")
    site.run("job start solo/job.yaml")
    state = wait_for_phase(site.client, "solo", "finished", "failed", timeout=400)
    assert (state["phase"], state["output_dir"]) == ("finished", "/data/runs/solo")
    assert said(site.server, "cat /data/shared/copies/solo/_outputs/model") == "trained"
    site.run("job remove solo")


def test_a_dead_server_holds_nothing_up_and_the_folder_returns_with_it(site):
    server, client = site.server, site.client
    server.power_off()
    assert shared_finding(site, client)["summary"] == "/shared hangs: its server node1 does not answer"
    assert "its server node1 does not answer" in site.run(f"plan {ONLY}", None).said
    client.run("systemctl daemon-reload", timeout=80)

    client.reboot()
    assert mounted(client) == ""
    assert "shared" not in said(client, "systemd-analyze critical-chain multi-user.target")
    assert shared_finding(site, client)["summary"].startswith("/shared is not mounted: its server node1")

    server.power_on()
    wait_until(lambda: mounted(client), 400, "the folder to come back")
    assert said(client, "cat /shared/runs/model") == "weights"


def test_disks_that_come_back_blank_export_nothing_until_they_are_formatted(site):
    server, client = site.server, site.client
    write_job(site, "pair", "nodes: 2\nretries: 1\nignore_checks: [all]\n")
    site.run("job start pair/job.yaml")
    wait_until(lambda: ranks_started(server) == {"0", "1"}, 400, "both ranks")
    server.power_off()
    for disk, size in server.disks.items():
        with open(disk, "wb") as image:
            image.truncate(size)
    server.power_on()
    assert "the volume that holds it is not mounted" in shared_finding(site, server)["summary"]
    assert client.run("timeout --signal=KILL 20 touch /shared/lost", check=False).returncode != 0
    assert [wait_for_phase(node, "pair", "waiting", timeout=400)["cause"] for node in (server, client)] == [
        "volume",
        "volume",
    ]
    assert said(server, "find /data /shared -type f") == ""

    site.run(f"apply {ONLY} --format --yes", timeout=1800)
    client.run("runuser -u trainer -- sh -c 'echo again > /shared/runs/model'")
    assert said(server, "cat /data/shared/runs/model") == "again"
    site.run("job start pair/job.yaml")
    wait_until(lambda: ranks_started(server) == {"0", "1"}, 400, "both ranks on the new volume")
    site.run("job remove pair")


def test_rollback_takes_a_busy_mount_and_the_export_away_and_leaves_the_data(site):
    server, client = site.server, site.client
    client.run("systemd-run --working-directory=/shared/runs sleep infinity")
    site.run("rollback --to start --yes", timeout=1800)
    assert (mounted(server), mounted(client)) == ("", "")
    assert said(server, "cat /data/shared/runs/model") == "again"
    for node in (server, client):
        assert said(node, "ss -Hltn '( sport = 111 or sport = 2049 )'") == ""
        assert said(node, f"find /etc/systemd/system {LEFT_BEHIND}") == ""


def test_an_existing_export_is_mounted(site):
    filer, client = site.server, site.client
    filer.run(
        "apt-get install -qq --no-install-recommends nfs-kernel-server && install -d -m 1777 /srv/filer"
        f" && echo '/srv/filer {client.address}(rw,no_subtree_check)' >> /etc/exports"
        " && systemctl restart nfs-server"
    )
    site.manage(client, ansible_ssh_timeout=60)
    site.configure(f"storage: {{shared: {{mount: /shared, source: '{filer.address}:/srv/filer'}}}}")
    site.run(f"apply {ONLY} --yes", timeout=1800)
    assert site.hosts(f"plan {ONLY}")[client.name]["status"] == "unchanged"
    assert shared_finding(site, client)["status"] == "pass"
    client.run("runuser -u trainer -- sh -c 'echo theirs > /shared/runs/model'")
    assert said(filer, "cat /srv/filer/runs/model") == "theirs"
