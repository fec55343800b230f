"""Docker's published ports and ufw's side effects, in plans, drift and doctor."""

from subprocess import CompletedProcess

import pytest

from hostprep.node.checks.registry import STATES, run_checks
from hostprep.node.writer.kinds.published_ports import NAME, PROGRAM, UNIT
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.planner import PARTS, plan_host
from tests.node.checks.conftest import findings
from tests.provision.plans import content, notes, wanted
from tests.stand_ins.machine import UFW_FILES, configuration

SYSCTLS = "/etc/ufw/sysctl.conf"
REDIRECTS, MARTIANS = "net.ipv4.conf.all.accept_redirects", "net.ipv4.conf.all.log_martians"


def container(name, *ports):
    published = [{"protocol": "tcp", "port": port, "container_port": inside} for port, inside in ports]
    return {"id": name, "name": name, "gpus": None, "published": published}


@pytest.fixture
def hardened(fleet):
    node = fleet["node1"]
    node.put(UFW_FILES)
    node.install("ufw")
    node.sections["listeners"] = []
    fleet.listed = ["node1"]
    fleet.configure("access: {fail2ban: false, ssh: false}")
    assert fleet.apply("access")["node1"].failure is None
    return node


def as_an_earlier_release_left_it(node):
    node.tables.clear()
    node.active.discard(UNIT)
    node.path(PROGRAM).unlink()


def test_the_plan_names_each_container_by_the_hosts_port(machine):
    route = "### RULES ###\n\n### tuple ### route:allow tcp 443 172.17.0.4 any 0.0.0.0/0 in\n"
    machine.put(UFW_FILES | {"/etc/ufw/user.rules": route})
    machine.sections["containers"] = [
        container("notebook", (8888, 80), (2222, 22)),
        container("board", (80, 6006)),
        container("proxy", (8443, 443)),
    ]
    machine.sections["listeners"] = [{"protocol": "tcp", "port": 8888, "process": "docker-proxy"}]
    assert notes(machine.plan("access.firewall", "access: {firewall: {allow: 80}}"), "warning") == {
        "container notebook": "it publishes 8888/tcp, 2222/tcp, which the firewall will cut off"
    }


def test_a_node_that_an_earlier_release_hardened_is_told_and_mended(fleet, hardened):
    hardened.sections["containers"] = [container("notebook", (8888, 80))]
    assert notes(hardened.plan("access.firewall"), "warning") == {}
    as_an_earlier_release_left_it(hardened)

    assert findings(hardened)["host.firewall"].evidence == ["port 8888/tcp: notebook"]
    assert list(notes(hardened.plan("access.firewall"), "warning")) == ["container notebook"]
    fleet.apply("access")
    assert findings(hardened)["host.firewall"].status == "pass"


@pytest.mark.parametrize("lost", ["FORWARD -j", "-o docker0", "--ctorigdstport 22", "-j DROP"])
def test_drift_and_doctor_notice_a_missing_rule(hardened, lost):
    rules = hardened.tables["ip6tables", "mangle"]
    rules.remove(next(rule for rule in rules if lost in rule))
    assert findings(hardened)["host.firewall"].status == "warn"
    assert wanted(hardened.plan("access.firewall"), "firewall") == {NAME: "active"}


def test_switching_access_off_unloads_rules_that_are_partly_there(fleet, hardened):
    hardened.active.discard(UNIT)
    fleet.configure("access: false")
    fleet.apply("access")
    assert not any(hardened.tables.values())
    assert not hardened.exists(PROGRAM)


def test_a_snapshot_of_an_earlier_release_is_judged(hardened):
    hardened.sections["containers"] = [{"id": "1", "name": "old", "gpus": None}]
    hardened.sections["listeners"] = [{"protocol": "tcp", "port": 8888, "process": "docker-proxy"}]
    parts = [part for part in PARTS if part.name == "access.firewall"]
    host, health = hardened.host(parts=parts), hardened.snapshot(ProbeRequest(STATES, health=True))
    for snapshot in (host.snapshot, health):
        del snapshot.sections["ufw_effects"], snapshot.sections["routed_ports"]
        del snapshot.sections["lacks_mangle_table"]
        for key in [key for key in snapshot.states if "published-ports" in key or "FORWARD" in key]:
            del snapshot.states[key]
    host.owned.clear()

    plan = plan_host(host, parts)
    assert (plan.changes, plan.notes) == ([], [])
    verdict = run_checks(health, configuration().check_policy)["host.firewall"]
    assert (verdict.status, verdict.evidence) == ("warn", ["port 8888/tcp: Docker"])


def test_beside_another_firewall_published_ports_are_said_to_be_open(machine):
    machine.active.add("firewalld.service")
    machine.sections["containers"] = [container("notebook", (8888, 80))]
    assert list(notes(machine.plan("access.firewall"), "warning")) == ["Docker"]


def with_live(machine, values):
    machine.put({f"/proc/sys/{name.replace('.', '/')}": value for name, value in values.items()})


def test_ufws_kernel_values_are_planned_before_it_is_installed(machine):
    with_live(machine, {REDIRECTS: "1", MARTIANS: "0"})
    plan = machine.plan("access.firewall")
    assert wanted(plan, "sysctl") == {REDIRECTS: "0"}
    assert SYSCTLS not in wanted(plan, "block")


@pytest.mark.parametrize(
    ("line", "provider", "text", "kept"),
    [
        ("net/ipv4/conf/all/log_martians=0", f"{MARTIANS} = 1", "", f"{MARTIANS}=1\n"),
        ("net/ipv4/conf/all/log_martians=0", "", f"kernel: {{sysctl: {{{MARTIANS}: 1}}}}", f"{MARTIANS}=1\n"),
        (
            "net/ipv4/conf/all/rp_filter=1",
            "net.ipv4.conf.*.rp_filter=2",
            "",
            "net.ipv4.conf.all.rp_filter=2\n",
        ),
        ("net/ipv4/ip_forward=1", "net.ipv4.ip_forward=0", "", None),
    ],
)
def test_values_that_ufw_ships_give_way_and_the_users_own_lines_do_not(machine, line, provider, text, kept):
    defaults = UFW_FILES["/etc/default/ufw"] + f"IPT_SYSCTL={SYSCTLS}\n"
    machine.put(
        UFW_FILES | {"/etc/default/ufw": defaults, SYSCTLS: line, "/etc/sysctl.d/60-x.conf": provider}
    )
    with_live(machine, {MARTIANS: "1", "net.ipv4.conf.all.rp_filter": "2", "net.ipv4.ip_forward": "0"})
    plan = machine.plan("access.firewall", text)
    if kept:
        assert (content(plan, SYSCTLS), wanted(plan, "sysctl")) == (kept, {})
    else:
        assert (wanted(plan, "block"), wanted(plan, "sysctl")) == ({}, {"net.ipv4.ip_forward": "1"})


def forwarded(packets):
    return {"/proc/net/snmp": f"Ip: Forwarding ForwDatagrams\nIp: 1 {packets}\nIcmp: InMsgs\nIcmp: 7\n"}


DOCKER0 = {"/sys/class/net/docker0/bridge/stp_state": "0"}
# As iptables 1.8.9 lists them with --verbose.
DOCKERS = (
    "-P FORWARD ACCEPT -c 0 0\n-N DOCKER\n-A INPUT -i lo -c 900 9000 -j ACCEPT\n"
    "-A FORWARD -c 39 2055 -j DOCKER-USER\n-A FORWARD -i docker0 ! -o docker0 -c 22 1171 -j ACCEPT\n"
    "-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -c 17 884 -j ACCEPT\n"
)


@pytest.mark.parametrize(
    ("forwards", "files", "rules", "expected"),
    [
        ("0", forwarded(5), "", "closed"),
        ("1", forwarded(5), "-P FORWARD DROP -c 5 300", "closed"),
        ("1", forwarded(0), "", "closed with a warning"),
        ("1", forwarded(5), "", "open"),
        ("1", {"/proc/net/snmp6": "Ip6OutForwDatagrams     \t3\n"}, "", "open"),
        ("1", {"/sys/class/net/wg0/type": "65534"}, "", "open"),
        ("1", DOCKER0, "", "open"),  # Docker's nftables backend
        ("1", DOCKER0 | forwarded(39), DOCKERS, "closed with a warning"),
        ("1", DOCKER0 | forwarded(45), DOCKERS, "open"),
    ],
)
def test_only_a_host_that_is_seen_to_route_goes_on_routing(
    machine, monkeypatch, forwards, files, rules, expected
):
    with_live(machine, {"net.ipv4.ip_forward": forwards})
    machine.put(files)
    run = machine.run
    listing = CompletedProcess([], 0, rules, "")
    monkeypatch.setattr(
        machine, "run", lambda *argv, **kw: listing if "--verbose" in argv else run(*argv, **kw)
    )
    plan = machine.plan("access.firewall")
    policy = wanted(plan, "variable").get("/etc/default/ufw:DEFAULT_FORWARD_POLICY")
    assert policy == ('"ACCEPT"' if expected == "open" else None)
    assert ("routing" in notes(plan, "warning")) == (expected == "closed with a warning")


def test_a_family_that_is_closed_is_not_opened_for_the_others_sake(machine, monkeypatch):
    with_live(machine, {"net.ipv4.ip_forward": "1", "net.ipv6.conf.all.forwarding": "1"})
    machine.put(forwarded(5))
    run, closed = machine.run, CompletedProcess([], 0, "-P FORWARD DROP -c 0 0", "")
    monkeypatch.setattr(
        machine,
        "run",
        lambda *argv, **kw: closed if {"ip6tables", "--verbose"} <= set(argv) else run(*argv, **kw),
    )
    plan = machine.plan("access.firewall")
    assert "/etc/default/ufw:DEFAULT_FORWARD_POLICY" not in wanted(plan, "variable")
    assert "routing" in notes(plan, "warning")


def test_a_container_is_named_where_a_denial_comes_before_the_rule_that_allows_it(machine):
    rules = ("deny tcp 8001", "allow tcp 8000:8009", "deny tcp 8002")
    tuples = "".join(f"### tuple ### {rule} 0.0.0.0/0 any 0.0.0.0/0 in\n" for rule in rules)
    one_stranger = "### tuple ### deny tcp 8003 0.0.0.0/0 any 192.0.2.1 in\n"
    machine.put(UFW_FILES | {"/etc/ufw/user.rules": f"### RULES ###\n{one_stranger}{tuples}"})
    machine.sections["containers"] = [container(f"at{port}", (port, 80)) for port in (8001, 8002, 8003)]
    assert list(notes(machine.plan("access.firewall"), "warning")) == ["container at8001"]


def test_without_a_mangle_table_ufw_is_still_switched_on(machine, monkeypatch):
    said = "ip6tables v1.8.9 (legacy): can't initialize ip6tables table `mangle': Table does not exist"
    run, refusal = machine.run, CompletedProcess([], 3, "", said)
    monkeypatch.setattr(
        machine,
        "run",
        lambda *argv, **kw: refusal if {"ip6tables", "mangle"} <= set(argv) else run(*argv, **kw),
    )
    machine.sections["containers"] = [container("notebook", (8888, 80))]
    plan = machine.plan("access.firewall")
    assert wanted(plan, "firewall") == {"ufw": "active"}
    assert list(notes(plan, "warning")) == ["Docker"]


def test_a_forward_policy_that_the_user_closes_again_stays_closed(fleet):
    node = fleet["node1"]
    node.put(UFW_FILES)
    node.install("ufw")
    with_live(node, {"net.ipv4.ip_forward": "1"})
    node.put(forwarded(5))
    fleet.listed = ["node1"]
    fleet.configure("access: {fail2ban: false, ssh: false}")
    fleet.apply("access")
    assert 'DEFAULT_FORWARD_POLICY="ACCEPT"' in node.text("/etc/default/ufw")
    assert node.plan("access.firewall").changes == []
    node.put({"/etc/default/ufw": node.text("/etc/default/ufw").replace("ACCEPT", "DROP")})
    assert node.plan("access.firewall").changes == []
