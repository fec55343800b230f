"""`job replace`, and a node whose address changes."""

import json
import shutil

import pytest

from tests.e2e.jobs import has_unit, state_of, wait_for_phase
from tests.e2e.pool import Cluster, shared_folder, split, wait_for_spare
from tests.lab import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.full]

ALONE = "spares: node2\noutput_dir: /shared/pair\ndeadlines: {replace: 10s}"
SECRET = {"TOKEN": 'a "b" {{ c }} é'}


def test_a_node_that_is_gone_and_one_that_is_slow_are_replaced_without_the_job_file(
    lab, operator, tmp_path_factory
):
    pool = Cluster(lab, operator, shared_folder(tmp_path_factory), 4)
    first, second, third, fourth = pool.nodes
    operator.run("apply --only training")
    pool.start("nodes: 2\nhosts: [node1, node2]\nsecrets: [TOKEN]\ndeadlines: {peer: 5}", env=SECRET)
    pool.wait_for_ranks_on(first, second)
    first.power_off()
    assert "`hostprep job replace pair node1`" in wait_for_phase(second, "pair", "waiting")["remedy"]
    assert "`hostprep job replace pair node1`" in operator.run("job start pair/job.yaml", 4, env=SECRET).said

    shutil.move(operator.folder / "pair", operator.folder / "elsewhere")
    assert "node3 took the rank of node1" in operator.run("job replace pair node1").stdout
    pool.wait_for_ranks_on(third, second)
    operator.run("job replace pair node2 node4")
    pool.wait_for_ranks_on(third, fourth)
    assert not has_unit(second, "pair")
    assert json.loads(fourth.run("cat /var/lib/hostprep/jobs/pair/secrets.json").stdout) == SECRET

    first.power_on()
    wait_for_phase(first, "pair", "waiting")
    assert "job remove pair --limit node1" in operator.run("job status pair").stderr
    operator.run("job remove pair --limit node1")
    operator.run("job restart elsewhere/job.yaml", env=SECRET)
    pool.wait_for_ranks_on(third, fourth)
    assert pool.overlaps() == []


def test_the_spare_of_a_job_on_one_node_waits_for_the_command(lab, operator, tmp_path_factory):
    pool = Cluster(lab, operator, shared_folder(tmp_path_factory), 2)
    first, spare = pool.nodes
    assert "only at `hostprep job replace`" in pool.start(ALONE).said
    pool.wait_for_ranks_on(first)
    wait_for_spare(spare)
    first.power_off()
    log = "journalctl -u hostprep-job@pair"
    wait_until(lambda: "run `hostprep job replace pair node1`" in spare.run(log).stdout, 60, "a warning")
    assert state_of(spare, "pair")["cause"] == "spare"
    operator.run("job replace pair node1")
    pool.wait_for_ranks_on(spare)

    first.power_on()
    assert wait_for_phase(first, "pair", "failed")["cause"] == "taken"
    assert pool.overlaps() == []


def test_a_replaced_node_that_only_the_controller_had_lost_ends_its_launch(lab, operator, tmp_path_factory):
    pool = Cluster(lab, operator, shared_folder(tmp_path_factory), 2)
    first, spare = pool.nodes
    pool.start(ALONE)
    pool.wait_for_ranks_on(first)
    wait_until(lambda: (state_of(spare, "pair")["of_nodes"] or {}).get("heard"), 60, "the spare's call")
    first.run("iptables -I INPUT -p tcp --dport 22 -j REJECT --reject-with tcp-reset")
    assert "still at work on node1" in operator.run("job replace pair node1", 4).stderr

    split([first], [spare])
    wait_until(lambda: not state_of(spare, "pair")["of_nodes"]["heard"], 60, "silence")
    operator.run("job replace pair node1")
    assert wait_for_phase(first, "pair", "failed")["cause"] == "taken"
    pool.wait_for_ranks_on(spare)


@pytest.mark.parametrize("command", ["apply --only training", "job start pair/job.yaml"])
def test_a_new_cluster_address_is_followed(lab, operator, tmp_path_factory, command):
    pool = Cluster(lab, operator, shared_folder(tmp_path_factory), 2, networks=("cluster", "storage"))
    first, second = pool.nodes
    operator.configure("network: {cluster_cidr: 10.77.2.0/24}\n")
    operator.run("apply --only training")
    pool.start("nodes: 2\ndeadlines: {peer: 5}")
    pool.wait_for_ranks_on(first, second)
    first.run("ip address flush dev eth1 && ip address add 10.77.2.99/24 dev eth1")
    for node in pool.nodes:
        wait_for_phase(node, "pair", "waiting")
    operator.run(command.replace("training", "training,network"))
    pool.wait_for_ranks_on(first, second)
    assert pool.beats()[-1][4] == "10.77.2.99"
