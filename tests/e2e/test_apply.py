"""plan, apply and doctor on real nodes, checked with testinfra rather than with hostprep's own probe."""

import json
import sys
from pathlib import Path

import pytest

from tests.e2e.operator import Operator, findings, fingerprint, names
from tests.lab import Lab, wait_until

pytestmark = pytest.mark.lab

ANSIBLE_PLAYBOOK = Path(sys.executable).with_name("ansible-playbook")
ONLY_TRAINING = "--only training"


class TestTwoFreshNodes:
    """Debian 12 and 13 with nothing but SSH, sudo and python3, and no configuration file."""

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        with Lab() as lab:
            site = Operator(lab, tmp_path_factory.mktemp("site"))
            site.nodes = [
                lab.container("node1", networks=("public", "cluster")),
                lab.container("node2", networks=("public", "cluster"), release="trixie"),
            ]
            site.manage(*site.nodes)
            site.fresh = [fingerprint(node, "/etc", "/var/lib", "/root") for node in site.nodes]
            site.plan = site.hosts("plan --check", status=3)
            site.planned = [fingerprint(node, "/etc", "/var/lib", "/root") for node in site.nodes]
            site.applied = site.hosts("apply")
            yield site

    def test_plan_changes_nothing_and_foretells_apply(self, site):
        for fresh, planned in zip(site.fresh, site.planned, strict=True):
            assert not {line for line in fresh ^ planned if "wtmp" not in line and "/systemd/" not in line}
        for name, host in site.applied.items():
            assert host["status"] == "changed"
            assert host["changes"] == site.plan[name]["changes"]

    def test_the_tools_are_installed(self, site):
        for node in site.nodes:
            for tool in ("gcc", "cmake", "ninja", "git", "tmux", "htop", "numactl", "nvme", "sar", "zstd"):
                assert node.host.exists(tool), tool

    def test_the_training_user_has_folders_and_an_environment_but_no_sudo(self, site):
        for node in site.nodes:
            assert node.host.user("trainer").groups == ["trainer"]
            assert node.run("runuser -u trainer -- sudo -n true", check=False).returncode != 0
            for folder in ("datasets", "runs", "huggingface"):
                assert node.host.file(f"/data/{folder}").user == "trainer"
            login = node.run("su - trainer -c 'echo $HF_HOME $GLOO_SOCKET_IFNAME'")
            assert login.stdout == "/data/huggingface eth1\n"

    def test_logind_keeps_shared_memory(self, site):
        ask = "busctl get-property org.freedesktop.login1 /org/freedesktop/login1"
        for node in site.nodes:
            assert node.run(f"{ask} org.freedesktop.login1.Manager RemoveIPC").stdout == "b false\n"

    def test_peers_use_the_private_network_though_the_inventory_has_public_addresses(self, site):
        for node, peer in (site.nodes, site.nodes[::-1]):
            assert node.run(f"getent hosts {peer.name}").stdout.split()[0] == peer.addresses["cluster"]
            settings = [
                x for x in node.host.file("/etc/nccl.conf").content_string.splitlines() if x[0] != "#"
            ]
            assert settings == ["NCCL_DEBUG=WARN", "NCCL_SOCKET_IFNAME==eth1"]

    def test_the_hardening_runs(self, site):
        for node in site.nodes:
            assert "Default: deny (incoming)" in node.run("ufw status verbose").stdout
            assert node.host.service("fail2ban").is_running
            assert "passwordauthentication no" in node.run("sshd -T").stdout
            assert node.run("systemctl is-system-running").stdout == "running\n"

    def test_what_a_container_cannot_have_is_not_applicable(self, site):
        notes = {note["subject"]: note for note in site.applied["node1"]["notes"]}
        assert notes["vm.swappiness"]["kind"] == "not_applicable"
        assert "read-only" in notes["vm.swappiness"]["reason"]

    def test_a_second_apply_is_empty_and_makes_one_remote_command_a_host(self, site):
        ssh = site.write("counting-ssh", f'#!/bin/sh\necho call >> {site.folder}/calls\nexec ssh "$@"\n')
        ssh.chmod(0o755)
        sudo_calls = "journalctl --quiet --identifier=sudo --grep='session opened' | wc -l"
        before = [int(node.run(sudo_calls).stdout) for node in site.nodes]

        again = site.hosts("apply", env={"ANSIBLE_SSH_EXECUTABLE": ssh})

        assert [(host["status"], host["changes"]) for host in again.values()] == [("unchanged", [])] * 2
        assert (site.folder / "calls").read_text() == "call\n" * 2
        assert [int(node.run(sudo_calls).stdout) for node in site.nodes] == [count + 1 for count in before]

    def test_a_hand_edit_shows_in_doctor_and_apply_mends_it(self, site):
        path, node = "/etc/security/limits.d/90-hostprep.conf", site.nodes[0]
        wanted = node.host.file(path).content_string
        for host in site.hosts("doctor").values():
            drifts = {each["status"] for name, each in findings(host).items() if name.startswith("drift")}
            assert drifts == {"pass", "skip"}
        node.run(f"sed -i s/unlimited/64/ {path}")

        examined = site.hosts("doctor --strict", status=1)
        drift = findings(examined["node1"])["drift.training"]
        assert drift["status"] == "warn"
        assert drift["evidence"] == [
            f"{path}: differs",
            "  -trainer - memlock 64",
            "  +trainer - memlock unlimited",
        ]
        assert drift["remedy"] == "hostprep apply -i hosts.ini"
        assert findings(examined["node2"])["drift.training"]["status"] == "pass"

        assert names(site.hosts("apply")["node1"]["changes"]) == {path}
        assert node.host.file(path).content_string == wanted

    def test_a_setting_that_is_removed_leaves_the_node(self, site):
        node = site.nodes[1]
        before = fingerprint(node)
        site.configure("network: {nccl: {NCCL_IB_TIMEOUT: 22}}\naccess: {firewall: {allow: [8888]}}")
        site.run("apply")
        assert node.host.file("/etc/nccl.conf").contains("NCCL_IB_TIMEOUT=22")
        assert "8888" in node.run("iptables -S").stdout

        site.configure("network: {peer_names: false}\ntraining: {keep_ipc: false}")
        site.run("apply")
        assert not node.host.file("/etc/nccl.conf").contains("NCCL_IB_TIMEOUT")
        assert "8888" not in node.run("iptables -S").stdout
        assert not node.host.file("/etc/hosts").contains("node1")
        assert not node.host.file("/etc/systemd/logind.conf.d/90-hostprep.conf").exists

        site.configure("")
        site.run("apply")
        assert fingerprint(node) == before

    @pytest.mark.parametrize("peer_answers", [True, False])
    def test_limit_keeps_the_other_peers(self, site, peer_answers):
        node, peer = site.nodes
        untouched = fingerprint(peer, "/etc", "/var/lib/hostprep")
        site.configure(f"access: {{firewall: {{allow: [{7000 + peer_answers}]}}}}")
        if not peer_answers:
            peer.power_off()
        try:
            assert list(site.hosts("apply --limit node1 --timeout 2")) == ["node1"]
        finally:
            peer.power_on()
        assert f"-s {peer.addresses['cluster']}/32 -j ACCEPT" in node.run("iptables -S").stdout
        assert node.host.file("/etc/hosts").contains("node2")
        assert fingerprint(peer, "/etc", "/var/lib/hostprep") == untouched


def test_a_saved_plan_runs_with_plain_ansible_playbook(operator, node):
    text = '{{ 7*7 }} $HOME `id` %n "quoted" it\'s \\ é'
    operator.configure(json.dumps({"training": {"env": {"TRICKY": text}}, "packages": {"install": ["tree"]}}))
    operator.run("plan --out saved")
    assert not node.host.user("trainer").exists

    operator.lab.run(
        [ANSIBLE_PLAYBOOK, "-i", "hosts.ini", "saved/apply.yml"], cwd=operator.folder, check=True
    )

    operator.run("plan --check")
    assert node.run("su - trainer -c 'printenv TRICKY'").stdout == f"{text}\n"
    under_systemd = "systemd-run --quiet --pipe -p EnvironmentFile=/etc/hostprep/job.env printenv TRICKY"
    assert node.run(under_systemd).stdout == f"{text}\n"


def test_a_saved_plan_that_has_gone_stale_changes_nothing(operator, node):
    operator.run(f"plan {ONLY_TRAINING} --out saved")
    node.run("echo mine > /etc/profile.d/hostprep.sh")
    before = fingerprint(node)

    done = operator.lab.run([ANSIBLE_PLAYBOOK, "-i", "hosts.ini", "saved/apply.yml"], cwd=operator.folder)

    assert done.returncode != 0
    assert "/etc/profile.d/hostprep.sh has changed since the plan was made" in done.stdout
    assert fingerprint(node) == before


def test_bad_hosts_neither_stop_nor_hide_the_good_one(lab, operator):
    problems = {
        "keyless": ("rm /home/admin/.ssh/authorized_keys", "unreachable", "login was refused", "ssh-copy-id"),
        "asks": ("echo 'admin ALL=(ALL) ALL' > /etc/sudoers.d/admin", "failed", "needs a password", "-K"),
        "fedora": (
            "rm /etc/os-release; printf 'ID=fedora\\nPRETTY_NAME=\"Fedora 42\"\\n' > /etc/os-release",
            "failed",
            "Fedora 42 on",
            "Ubuntu 22.04, 24.04, 26.04",
        ),
        "pythonless": ("rm /usr/bin/python3", "failed", "no python3", "apt-get install python3"),
        "off": ("true", "unreachable", "cannot connect", "machine is up"),
    }
    nodes = {name: lab.container(name, preinstalled=True) for name in [*problems, "good"]}
    for name, (command, *_) in problems.items():
        nodes[name].run(command)
    nodes["off"].power_off()
    operator.manage(*nodes.values())

    done = operator.run(f"apply {ONLY_TRAINING} --json --timeout 3", status=1)

    hosts = {host["name"]: host for host in json.loads(done.stdout)["hosts"]}
    assert hosts["good"]["status"] == "changed"
    assert nodes["good"].host.user("trainer").exists
    for name, (_, status, cause, remedy) in problems.items():
        assert hosts[name]["status"] == status
        assert cause in hosts[name]["error"]["message"]
        assert remedy in hosts[name]["error"]["remedy"]
    assert not nodes["fedora"].host.file("/var/lib/hostprep").exists
    assert "a password is required" in Path(done.stderr.split("full log: ")[1].strip()).read_text()
    operator.run(f"apply {ONLY_TRAINING} --limit good,keyless --timeout 1", status=4)


def test_apt_trouble_is_named(operator, node):
    operator.configure("packages: {install: [tree], lock_timeout: 2s}")
    hold = (
        "import fcntl, time; f = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(f, 2); time.sleep(300)"
    )
    node.run(f'systemd-run --unit=holder python3 -c "{hold}"')
    wait_until(lambda: "POSIX" in node.run("cat /proc/locks").stdout, 10, "the lock")

    locked = operator.hosts("apply --only packages", status=1)["node1"]
    assert "apt's lock is held by process" in locked["error"]["message"]
    assert "packages.lock_timeout" in locked["error"]["remedy"]
    assert "tree" in names(locked["not_made"])

    node.run("systemctl stop holder")
    operator.configure("packages: {install: [tree, no-such-thing]}")
    missing = operator.hosts("apply --only packages", status=1)["node1"]
    assert missing["error"]["message"] == "apt has no package named no-such-thing"

    operator.configure("packages: {install: [t.ee]}")
    assert (
        "no package named t.ee"
        in operator.hosts("apply --only packages", status=1)["node1"]["error"]["message"]
    )


@pytest.mark.parametrize("sudo", [pytest.param("sudo", marks=pytest.mark.full), "sudo-rs"])
def test_a_sudo_password_works_and_is_never_logged(lab, operator, sudo):
    node = lab.container("node1", release="trixie")
    operator.manage(node)
    node.run("echo admin:open-sesame | chpasswd; echo 'admin ALL=(ALL) ALL' > /etc/sudoers.d/admin")
    if sudo == "sudo-rs":
        node.run("apt-get update && apt-get install -y sudo-rs && ln -sf sudo-rs /usr/bin/sudo")
        assert "sudo-rs" in node.run("sudo --version 2>&1").stdout

    assert "sudo needs a password" in operator.run(f"plan {ONLY_TRAINING}", status=1).said
    operator.write("password", "wrong\n")
    assert "refused the password" in operator.run("plan --become-password-file password", status=1).said
    operator.write("password", "open-sesame\n")
    operator.run(f"apply {ONLY_TRAINING} --become-password-file password")

    assert node.host.user("trainer").exists
    assert not any("open-sesame" in log.read_text() for log in operator.folder.rglob("ansible.log"))


@pytest.mark.full
def test_two_shared_subnets_are_an_error_until_one_is_named(lab, operator):
    nodes = [lab.container(name, preinstalled=True, networks=("cluster", "storage")) for name in ("a", "b")]
    subnets = {name: address.rpartition(".")[0] + ".0/24" for name, address in nodes[0].addresses.items()}
    operator.manage(*nodes)

    refusal = operator.run("apply", status=2).stderr
    assert all(subnet in refusal for subnet in subnets.values())
    assert not nodes[0].host.file("/var/lib/hostprep").exists

    operator.write(
        "group_vars/all.yml",
        f"fast: {subnets['storage']}\nhostprep_network: {{cluster_cidr: '{{{{ fast }}}}'}}",
    )
    operator.run("apply --only network")
    assert nodes[0].run("getent hosts b").stdout.split()[0] == nodes[1].addresses["storage"]


def test_doctor_finds_gpus_without_a_driver_and_leaves_nothing_behind(lab, operator):
    h100 = {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
    node = lab.container("node1", preinstalled=True, pci={"0000:17:00.0": h100, "0000:2a:00.0": h100})
    operator.manage(node)
    node.run("systemd-run --unit=broken --wait false", check=False)
    before = fingerprint(node, "/etc", "/home", "/root", "/tmp", "/var/tmp", "/var/lib/hostprep")

    found = findings(operator.hosts("doctor", status=1)["node1"])

    assert (found["gpu.driver"]["status"], found["gpu.count"]["status"]) == ("fail", "unknown")
    assert "0000:2a:00.0: device 0x2330, driver none" in found["gpu.driver"]["evidence"]
    assert found["units.failed"]["evidence"] == ["broken.service"]
    assert fingerprint(node, "/etc", "/home", "/root", "/tmp", "/var/tmp", "/var/lib/hostprep") == before
