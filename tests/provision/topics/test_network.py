import pytest

from hostprep.errors import InputError
from hostprep.fleet.cluster import find_cluster
from hostprep.protocol.snapshot import Snapshot
from tests.provision.plans import content, notes, wanted
from tests.stand_ins.machine import configuration


def interfaces(**addresses):
    return [{"interface": name, "address": address} for name, address in addresses.items()]


def cluster_of(*hosts, text=""):
    names = [f"node{number}" for number in range(1, len(hosts) + 1)]
    seen = {
        n: Snapshot({"addresses": {"value": own}}, {}) for n, own in zip(names, hosts, strict=True) if own
    }
    return find_cluster(dict.fromkeys(names, configuration(text)), seen)


def addresses(cluster):
    cluster.require_network()
    return [peer["address"] for peer in cluster.peers.values()]


def usual(number, **more):
    return interfaces(
        eth0=f"203.0.113.{number}/24", eth1=f"10.0.0.{number}/24", docker0="172.17.0.1/16", **more
    )


def test_the_one_shared_private_subnet_is_chosen():
    assert addresses(cluster_of(usual(1, eth2="192.168.5.1/24"), usual(2))) == ["10.0.0.1", "10.0.0.2"]


def test_several_are_listed_until_one_is_named():
    hosts = [usual(n, ib0=f"10.9.0.{n}/16") for n in (1, 2)]
    with pytest.raises(InputError, match=r"10.0.0.0/24 \(eth1 on node1\)\n  10.9.0.0/16 \(ib0"):
        addresses(cluster_of(*hosts))
    assert addresses(cluster_of(*hosts, text="network: {cluster_cidr: 10.9.0.0/16}")) == [
        "10.9.0.1",
        "10.9.0.2",
    ]


def test_a_host_outside_the_named_network_is_an_error():
    with pytest.raises(InputError, match=r"node1 has no address in 10\.7\.0\.0/24"):
        addresses(cluster_of(usual(1), usual(2), text="network: {cluster_cidr: 10.7.0.0/24}"))


def test_hosts_behind_lookalike_nats_share_nothing(machine):
    cluster = cluster_of(interfaces(eth0="10.0.2.15/24"), interfaces(eth0="10.0.2.15/24"))
    plan = machine.plan("access.firewall", cluster=cluster)
    assert plan.changes == []
    assert "share no private subnet" in notes(plan, "held")["firewall"]


def test_a_silent_peer_is_named(machine):
    plan = machine.plan("network.names", cluster=cluster_of(usual(1), usual(2), None))
    assert content(plan, "/etc/hosts") == "10.0.0.1 node1\n10.0.0.2 node2\n"
    assert "node3" in notes(plan, "held")["peers"]


def test_nccl_gets_the_exact_interface_and_leaves_the_images_lines(machine):
    machine.sections["addresses"] = usual(1)
    machine.put({"/etc/nccl.conf": "NCCL_DEBUG=INFO\n"})
    plan = machine.plan("network.nccl", cluster=cluster_of(usual(1), usual(2)))
    assert content(plan, "/etc/nccl.conf") == "NCCL_SOCKET_IFNAME==eth1\n"
    assert notes(plan, "overridden") == {"NCCL_DEBUG": "/etc/nccl.conf sets it to INFO"}


def test_chrony_comes_only_where_nothing_keeps_the_time(machine):
    assert wanted(machine.plan("network.clock"), "package") == {"chrony": "installed"}
    machine.active.add("systemd-timesyncd.service")
    assert machine.plan("network.clock").changes == []


def test_many_peers_are_let_in_by_blocks_that_hold_no_stranger():
    assert cluster_of(*map(usual, range(4, 8))).sources == [f"10.0.0.{number}" for number in range(4, 8)]
    large = cluster_of(*(usual(number) for number in (*range(63, 128), 200)))
    assert large.sources == ["10.0.0.63", "10.0.0.64/26", "10.0.0.200"]
