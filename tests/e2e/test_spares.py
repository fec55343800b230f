"""Spares under systemd, through power cuts and cut links. No controller runs while a rank moves."""

import pytest

from tests.e2e.jobs import state_of, supervisor_of, wait_for_phase, wait_for_starts, write_job
from tests.e2e.pool import Cluster, heal, shared_folder, split, wait_for_spare, webhook
from tests.lab import wait_until
from tests.stand_ins.gpu_node import give_gpus

pytestmark = pytest.mark.lab

PAIR = "nodes: 2\nspares: [node3]\ndeadlines: {replace: 15s}\n"


@pytest.fixture
def cluster(lab, operator, tmp_path_factory):
    def make(count):
        made.append(Cluster(lab, operator, shared_folder(tmp_path_factory), count))
        return made[0]

    made = []
    yield make
    assert made[0].overlaps() == []


def job_on(operator, host, status=0):
    return operator.hosts("job status pair", status)[host]["jobs"][0]


def test_a_spare_takes_the_first_rank_and_the_node_that_returns_is_the_spare(
    cluster, lab, operator, tmp_path
):
    pool = cluster(3)
    first, second, spare = pool.nodes
    with webhook(lab, tmp_path) as (address, messages):
        said = pool.start(PAIR + "webhook: HOOK", env={"HOOK": address}).said
        assert "node3 takes over when a node is gone for 15 s" in said
        pool.wait_for_ranks_on(first, second)
        wait_for_spare(spare)
        first.power_off()
        pool.wait_for_ranks_on(spare, second)
        (told,) = wait_until(
            lambda: [it for it in messages() if it["cause"] == "replaced"], 60, "the webhook"
        )
    assert (told["replacement"]["old"], told["replacement"]["new"], told["spares_ready"]) == (
        "node1",
        "node3",
        0,
    )
    assert pool.beats()[-1][4] == spare.address
    said = operator.run("job status pair", status=4).stdout
    assert "node3 took the rank of node1, since it had been gone for" in said
    assert "node1: it does not answer" in said

    first.power_on()
    wait_for_spare(first)
    wait_until(
        lambda: state_of(second, "pair")["spares"] == [{"host": "node1", "problem": ""}], 60, "a spare"
    )
    assert [job_on(operator, host)["rank"] for host in ("node1", "node2", "node3")] == [None, 1, 0]
    assert "1 spare ready" in operator.run("top --once").stdout
    operator.run("job stop pair")
    assert {state_of(node, "pair")["phase"] for node in pool.nodes} == {"stopped"}


@pytest.mark.full
def test_a_reboot_within_the_grace_replaces_nobody(cluster, operator):
    pool = cluster(3)
    first, second, spare = pool.nodes
    pool.start(PAIR.replace("15s", "60s, peer: 5"))
    pool.wait_for_ranks_on(first, second)
    wait_for_spare(spare)
    first.reboot()
    pool.wait_for_ranks_on(first, second)
    second.power_off()
    wait_until(lambda: "The spare node3 will take over" in state_of(first, "pair")["remedy"], 60, "a remedy")
    second.power_on()
    pool.wait_for_ranks_on(first, second)
    assert job_on(operator, "node1")["replacements"] == []
    assert spare.name not in {beat[1] for beat in pool.beats()}


@pytest.mark.full
def test_a_cut_link_that_heals_and_an_offender_that_is_left_out(cluster, operator):
    pool = cluster(3)
    first, second, third = pool.nodes
    pool.start(PAIR)
    pool.wait_for_ranks_on(first, second)
    for lost, going_on in ((first, (third, second)), (second, (third, first)), (first, (third, second))):
        wait_for_spare(next(node for node in going_on if state_of(node, "pair")["cause"] == "spare"))
        lost.cut_link()
        pool.wait_for_ranks_on(*going_on)
        lost.restore_link()
        wait_until(lambda: state_of(lost, "pair")["cause"] == "spare", 60, "a spare")  # noqa: B023
    wait_for_spare(first, "left out")

    third.power_off()
    wait_until(lambda: "No spare is ready" in state_of(second, "pair")["remedy"], 90, "a remedy")
    operator.run("job replace pair node3 node1")
    pool.wait_for_ranks_on(first, second)


@pytest.mark.full
def test_an_even_split_launches_on_neither_side(cluster, operator):
    pool = cluster(4)
    nodes = pool.nodes
    pool.start("nodes: 3\nspares: [node4]\ndeadlines: {replace: 10s}")
    pool.wait_for_ranks_on(*nodes[:3])
    wait_for_spare(nodes[3])
    split(nodes[:2], nodes[2:])
    for node in nodes[:3]:
        wait_for_phase(node, "pair", "waiting")
    beats = len(pool.beats())
    # The spare says so only once the whole grace has passed.
    wait_until(lambda: "node4: it does not answer" in operator.run("job status pair").stdout, 60, "a report")
    assert len(pool.beats()) == beats
    heal(nodes)
    pool.wait_for_ranks_on(*nodes[:3])
    assert job_on(operator, "node1")["replacements"] == []


@pytest.mark.full
def test_as_many_spares_as_nodes_do_not_make_a_second_launch(cluster):
    pool = cluster(4)
    nodes = pool.nodes
    said = pool.start("nodes: 2\nspares: [node3, node4]\ndeadlines: {replace: 10s}").said
    assert "node4 will take over only at `hostprep job replace`" in said
    pool.wait_for_ranks_on(*nodes[:2])
    wait_for_spare(nodes[2]), wait_for_spare(nodes[3])
    split(nodes[::2], nodes[1::2])
    pool.wait_for_ranks_on(nodes[0], nodes[2])
    heal(nodes)
    wait_for_spare(nodes[1])
    assert "node4" not in {beat[1] for beat in pool.beats()}


@pytest.mark.full
def test_a_dead_spare_is_reported_and_two_losses_in_a_row_are_made_up_for(cluster, lab, operator, tmp_path):
    pool = cluster(5)
    first, second, third, fourth, fifth = pool.nodes
    with webhook(lab, tmp_path) as (address, messages):
        more = "nodes: 3\nspares: [node4, node5]\ndeadlines: {replace: 15s}\nwebhook: HOOK"
        pool.start(more, env={"HOOK": address})
        pool.wait_for_ranks_on(first, second, third)
        fourth.power_off()
        (told,) = wait_until(messages, 60, "the webhook")
    assert (told["cause"], told["spares_ready"], "node4 is not ready" in told["text"]) == ("spare", 1, True)
    found = operator.hosts("doctor --limit node1", None)["node1"]["findings"]
    assert next(each for each in found if each["id"] == "jobs.failed")["summary"] == "1 spare not ready"

    first.power_off()
    pool.wait_for_ranks_on(fifth, second, third)
    second.power_off()
    wait_until(lambda: "No spare is ready" in state_of(third, "pair")["remedy"], 90, "a remedy")
    fourth.power_on()
    pool.wait_for_ranks_on(fifth, fourth, third)


@pytest.mark.full
def test_a_restart_keeps_the_new_ranks_and_a_start_adds_the_spare_that_missed_it(cluster, operator):
    pool = cluster(3)
    first, second, third = pool.nodes
    pool.start(PAIR + "hosts: [node1, node2]")
    pool.wait_for_ranks_on(first, second)
    first.power_off()
    pool.wait_for_ranks_on(third, second)
    assert "without the spare node1" in operator.run("job restart pair/job.yaml").said
    pool.wait_for_ranks_on(third, second)

    first.power_on()
    supervisors = [supervisor_of(node, "pair") for node in (second, third)]
    assert "have changed" not in operator.run("job start pair/job.yaml").said
    wait_for_spare(first)
    assert [supervisor_of(node, "pair") for node in (second, third)] == supervisors
    second.power_off()
    pool.wait_for_ranks_on(third, first)


@pytest.mark.full
def test_a_gpu_with_memory_errors_costs_the_rank_at_once(cluster, operator):
    pool = cluster(3)
    first, second, spare = pool.nodes
    for node in pool.nodes:
        give_gpus(node, 2)
    more = "setup: ['export FIRST=$MASTER_ADDR']\nignore_checks: [gpu.driver, gpu.count]"
    pool.start(f"nodes: 2\nspares: [node3]\n{more}")
    pool.wait_for_ranks_on(first, second)
    wait_for_spare(spare)
    first.run("mkdir -p /etc/hostprep && echo STAND_IN_NVML=ecc >> /etc/hostprep/job.env")
    first.run("systemctl kill --signal=KILL hostprep-job@pair")
    pool.wait_for_ranks_on(spare, second)
    assert "(gpu.ecc)" in job_on(operator, "node2")["replacements"][0]["reason"]
    wait_for_spare(first, "(gpu.ecc)")
    environment = second.run(f"cat /proc/{pool.last_pid(second)}/environ").stdout
    assert f"FIRST={spare.address}" in environment.split("\0")


@pytest.mark.full
def test_queued_trials_share_a_spare_and_their_results_come_from_the_new_node(cluster, operator):
    pool = cluster(3)
    first, second, spare = pool.nodes
    script = "until test -e /shared/end-$HOSTPREP_JOB; do sleep 0.1; done; hostname > $HOSTPREP_OUTPUT_DIR/by"
    write_job(operator, "pair", PAIR, script)
    for name in ("pair", "next"):
        operator.run(f"job start pair/job.yaml --queue --name {name}")
    wait_for_spare(spare)
    wait_for_starts(first, "/data/runs/pair", 1)
    first.power_off()
    wait_for_starts(spare, "/data/runs/pair", 1)
    assert state_of(second, "next")["cause"] == "queued"

    second.run("touch /shared/end-pair /shared/end-next")
    assert (
        "next on node2, node3: finished" in operator.run("job status --watch", status=4, timeout=180).stdout
    )
    first.power_on()
    operator.run("job fetch next results")
    assert (operator.folder / "results/by").read_text() == "node3\n"
