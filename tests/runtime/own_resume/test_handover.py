"""Which of a script's own checkpoints it is handed, and what becomes of the others."""

import shutil
import sys

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.job_state import JobState
from tests.node.supervisor.harness import wait_for
from tests.runtime.own_resume.loop_job import LoopJob
from tests.runtime.runs import zero_a_block
from tests.runtime.toy_job import HERE

pytestmark = pytest.mark.training


@pytest.fixture
def make(tmp_path, supervisors, warm_python):
    def make(kind="plain", root="job", **settings):
        command = [sys.executable, "-I", "-S", str(HERE / "warm_python.py"), warm_python, "train.py"]
        return LoopJob(tmp_path / root, supervisors, kind, command=command, **settings)

    return make


@pytest.fixture
def weights(make):
    return make(root="calm").finish().weights


def killed_at(step):
    return {"env": {"KILL_AT": str(step)}}


@pytest.mark.parametrize("kind", ["plain", "handle", "parts"])
def test_the_one_before_is_kept_although_the_script_overwrites_it(make, weights, kind):
    job = make(kind).fail("killed", **killed_at(14))
    assert job.sealed == [8, 12]
    damaged = job.out / ("last/model.pt" if kind == "parts" else "ckpt.pt")
    zero_a_block(job.store / "checkpoint-12")
    damaged.write_bytes(b"PK")
    assert (job.finish().starts, job.weights) == ([8], weights)
    assert [path.read_bytes() for path in job.store.glob(f"{SET_ASIDE}/unsealed*/**/{damaged.name}")] == [
        b"PK"
    ]


@pytest.mark.full
def test_with_none_usable_it_fails_and_moves_nothing(make):
    job = make().fail("killed", **killed_at(10))
    for step in job.sealed:
        zero_a_block(job.store / f"checkpoint-{step}")
    assert "wrong checksum" in job.fail("no-checkpoint").state.reason
    assert (job.sealed, job.starts) == ([4, 8], [])
    shutil.rmtree(job.store)
    assert job.fail("no-checkpoint").starts == []


def test_keep_prunes_the_scripts_series_and_its_copy_and_a_new_machine_goes_on(make, copy_folder):
    copy = copy_folder
    settings = {"checkpoints": {"keep": 2, "copy_to": str(copy)}, "outputs": ["samples"]}
    job = make("dcp", **settings)
    (job.work / "samples").mkdir()
    (job.work / "samples/a.txt").write_text("a sample")
    job.fail("killed", **killed_at(14))
    assert (sorted(path.name for path in job.out.glob("step_*")), job.state.copied_step) == (
        ["step_12", "step_8"],
        12,
    )
    assert steps_in(copy / "demo/_workdir/out") in ([8, 12], [4, 12], [12])  # a slow copy skips
    assert (copy / "demo/_outputs/_workdir/samples/a.txt").read_text() == "a sample"
    other = make("dcp", root="other", **settings).finish()
    assert (other.starts, other.state.run_ids) == ([12], job.state.run_ids)
    assert other.weights == make("dcp", root="calm").finish().weights


@pytest.mark.full
def test_without_keep_a_script_has_its_folder_to_itself(make):
    job = make("dcp")
    source = (job.work / "train.py").read_text()
    (job.work / "train.py").write_text(source.replace("mkdir(exist_ok=True)\n    loop", "mkdir()\n    loop"))
    assert sorted(path.name for path in job.finish().out.iterdir()) == [
        "step_12",
        "step_16",
        "step_4",
        "step_8",
    ]
    assert job.sealed == [4, 8, 12, 16]


def test_the_lines_that_a_failure_proposes_resume_from_what_was_saved_without_them(make, weights):
    job = make(resume=None, retries=3).fail("killed", **killed_at(10))
    assert (job.state.resume, job.starts) == ("no", [0])
    lines = 'resume: {checkpoints: "out/ckpt.pt", args: ["--resume_from", "{checkpoint}"]}'
    assert f"`{lines}`" in job.state.remedy
    job.finish(resume={"checkpoints": "out/ckpt.pt", "args": ["--resume_from", "{checkpoint}"]})
    assert (job.starts, job.weights, job.state.step) == ([8], weights, 16)


@pytest.mark.full
def test_a_pattern_that_misses_the_checkpoint_does_not_let_it_be_overwritten(make):
    job = make(resume={"checkpoints": "ckpt.pt"}, retries=3).fail("killed", **killed_at(10))
    assert (job.starts, '"out/ckpt.pt"' in job.state.remedy) == ([0], True)


def test_a_script_that_does_not_read_its_checkpoint_is_stopped_before_it_saves(make):
    job = make(resume={"checkpoints": "out/ckpt.pt"}, retries=3).fail("cannot-resume", **killed_at(10))
    assert (job.starts, job.sealed, "resume.args" in job.state.reason) == ([0, 0], [4, 8], True)


@pytest.mark.full
def test_other_arguments_need_consent_and_more_steps_do_not(make):
    job = make().fail("killed", **killed_at(10))
    assert (
        "--lr: not given -> 0.5"
        in job.fail("settings-changed", args=["--kind", "plain", "--lr", "0.5"]).state.reason
    )
    assert job.finish(args=["--kind=plain", "--steps", "12", "--save_every", "2"]).starts == [8]
    assert job.finish(args=["--lr", "0.5"], accept=True).starts == [12]


@pytest.mark.full
def test_from_step_goes_back_and_0_begins_a_new_run(make, weights):
    job = make().finish()
    run_ids = job.state.run_ids
    assert "Steps: 12, 16" in job.fail("no-checkpoint", from_step=8).state.reason
    assert (job.finish(from_step=12).starts, job.weights) == ([12], weights)
    assert (job.finish(from_step=0).starts, job.state.run_ids != run_ids) == ([0], True)
    assert {manifest.read_manifest(job.store / f"checkpoint-{step}").run_id for step in job.sealed} == {
        *job.state.run_ids
    }


@pytest.mark.full
def test_another_jobs_checkpoint_is_not_taken_unasked(make):
    job = make().fail("killed", **killed_at(10))
    shutil.rmtree(job.root / "state")
    assert "belongs to job demo" in job.fail("another-run", name="other").state.reason
    assert job.finish(name="other", accept=True).starts == [8]


@pytest.mark.full
def test_a_job_that_loses_its_resume_lines_does_not_begin_again(make):
    job = make().fail("killed", **killed_at(10))
    assert job.fail("cannot-resume", resume=None).starts == []


@pytest.mark.full
def test_weights_that_are_not_finite_do_not_push_the_last_good_ones_out(make):
    job = make(checkpoints={"keep": 1})
    source = (job.work / "train.py").read_text()
    poison = '        model[0].weight.data += torch.nan if step == 6 else 0\n        kill_once("KILL_AT"'
    (job.work / "train.py").write_text(source.replace('        kill_once("KILL_AT"', poison))
    assert job.finish().sealed == [4, 16]


@pytest.mark.full
@pytest.mark.parametrize("layout", ["shared", "separate", "replaced"])
def test_two_nodes_go_on_from_the_same_save(tmp_path, supervisors, layout, copy_folder):
    calm = LoopJob(tmp_path / "calm", supervisors, "plain", 2).finish()
    settings = {"port": free_port() - 2000, "retries": 3, "env": {"KILL_IN_SAVE": "12"}}
    settings |= {} if layout == "shared" else {"checkpoints": {"copy_to": str(copy_folder)}}
    (tmp_path / "peer.key").write_text("a secret")
    nodes = [LoopJob(tmp_path / name, supervisors, node=rank, **settings) for rank, name in enumerate("ab")]
    if layout == "shared":
        nodes[0].out.mkdir()
        nodes[1].out.symlink_to(nodes[0].out)
    if layout == "replaced":
        for node in nodes:
            node.launch(retries=0)
        assert [node.run.process.wait(300) != 0 for node in nodes] == [True, True]
        for folder in (nodes[0].out, nodes[0].store, nodes[0].root / "state"):
            shutil.rmtree(folder)
    for node in nodes:
        node.launch()
    first, second = (node.ended("finished") for node in nodes)
    assert (first.weights, first.starts[-1] in (4, 8)) == (calm.weights, True), first.output
    assert (first.state.run_ids, "put back" in second.output) == (second.state.run_ids, False)


@pytest.mark.full
def test_without_a_copy_a_new_node_gets_a_survivors_checkpoint_and_never_begins_anew(tmp_path, supervisors):
    (tmp_path / "peer.key").write_text("a secret")
    port = free_port() - 2000
    nodes = [LoopJob(tmp_path / name, supervisors, node=rank, port=port) for rank, name in enumerate("ab")]

    gone = []

    def replace(node):
        (aside := node.root.with_name(f"{node.root.name}-{len(gone)}")).mkdir()
        gone.append(aside)
        folders = [at for at in (node.out, node.store, node.root / "state") if at.exists()]
        return {folder.rename(aside / folder.name): folder for folder in folders}

    def launch(*more):
        for node in nodes:
            node.launch(args=["--kind", "plain", *more])
        return nodes

    assert [node.ended("finished").sealed[-1:] for node in launch("--steps", "8")] == [[8], []]
    lost = replace(nodes[0])
    for node in launch():
        assert "had a checkpoint of step" in node.ended("failed", "no-checkpoint").state.reason

    for aside, folder in lost.items():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(exist_ok=True)
        aside.rename(folder)
    replace(nodes[1])
    first, second = (node.ended("finished") for node in launch("--steps", "12"))
    assert (first.starts, first.state.step, second.state.run_ids) == ([8], 12, first.state.run_ids)
    assert "getting the checkpoint of step 8" in second.output

    replace(nodes[0])
    first, second = (node.ended("finished") for node in launch())
    assert (first.starts, first.state.step, second.state.run_ids) == ([8], 16, first.state.run_ids)
    assert first.output.count("getting the checkpoint of step 8") == 1


def two_nodes(tmp_path, supervisors, kind="plain", **settings):
    (tmp_path / "peer.key").write_text("a secret")
    settings["port"] = free_port() - 2000
    return [LoopJob(tmp_path / at, supervisors, kind, node=rank, **settings) for rank, at in enumerate("ab")]


def finish_on(nodes, steps):
    for node in nodes:
        node.launch(args=[*node.settings["args"], "--steps", str(steps)])
    first, _ = (node.ended("finished") for node in nodes)
    return first


@pytest.mark.full
def test_a_copy_that_lags_does_not_keep_a_node_from_the_first_ones_save(tmp_path, supervisors, copy_folder):
    nodes = two_nodes(tmp_path, supervisors, checkpoints={"copy_to": str(copy_folder)})
    finish_on(nodes, 8)
    for part in copy_folder.glob("demo/_workdir/out/checkpoint-*"):
        shutil.rmtree(part)
    assert finish_on(nodes, 12).starts == [8]


@pytest.mark.full
@pytest.mark.parametrize("has_copy", [False, True])
def test_a_node_that_saves_only_its_random_state_gets_the_rest(tmp_path, supervisors, copy_folder, has_copy):
    calm = LoopJob(tmp_path / "calm", supervisors, "accelerate", 2).finish()
    settings = {"checkpoints": {"copy_to": str(copy_folder)}} if has_copy else {}
    nodes = two_nodes(tmp_path, supervisors, "accelerate", **settings)
    finish_on(nodes, 8)
    for folder in (nodes[1].out, nodes[1].store, nodes[1].root / "state") if has_copy else ():
        shutil.rmtree(folder)
    assert (finish_on(nodes, 16).starts, nodes[0].weights) == ([8], calm.weights)
    assert not list(copy_folder.glob("demo/_workdir/out/*.node-1/*/optimizer.bin"))


@pytest.mark.full
def test_what_a_node_was_once_sent_is_no_part_of_its_later_saves(tmp_path, supervisors):
    calm = LoopJob(tmp_path / "calm", supervisors, "parts", 2).finish()
    nodes = two_nodes(tmp_path, supervisors, "parts")
    ending = '            (folder / "step.json").write_text(json.dumps(step))\n'
    seeds = """        (self.out / "last").mkdir(exist_ok=True)
        torch.save(torch.get_rng_state(), self.out / f"last/rng_{RANK}.pt")
"""
    for script in (node.work / "train.py" for node in nodes):
        script.write_text(script.read_text().replace(ending, ending + seeds))
    finish_on(nodes, 4)
    for folder in (nodes[1].out, nodes[1].store, nodes[1].root / "state"):
        shutil.rmtree(folder)
    finish_on(nodes, 12)
    assert (finish_on(nodes, 16).starts, nodes[0].weights) == ([12], calm.weights)


def come_back_as_spare(node, earlier, run_ids):
    """With the files that it had then, and with no more state than a spare keeps."""
    shutil.rmtree(node.root)
    shutil.copytree(earlier, node.root, symlinks=True)
    shutil.rmtree(node.root / "state")
    (node.root / "state").mkdir()
    state = JobState("waiting", "", "boot", 0, run_ids=run_ids, is_scanned=True)
    (node.root / "state/state.json").write_text(state.dumps())


def stepped_in(host):
    return [{"time": 1, "old": "x", "new": host, "rank": 0, "reason": "it was gone"}]


@pytest.mark.parametrize("from_step", [pytest.param(0, marks=pytest.mark.full), 4])
def test_a_spare_does_not_take_its_own_old_steps_for_newer_than_the_copy(
    tmp_path, supervisors, copy_folder, from_step
):
    job = LoopJob(tmp_path / "a", supervisors, checkpoints={"copy_to": str(copy_folder), "keep": 9}).finish()
    shutil.copytree(job.root, tmp_path / "earlier", symlinks=True)
    job.finish(from_step=from_step, accept=True, args=["--kind", "plain", "--steps", "8"])
    come_back_as_spare(job, tmp_path / "earlier", job.state.run_ids)
    assert job.finish(replacements=stepped_in("a"), accept=True).starts == [8]


@pytest.mark.full
@pytest.mark.parametrize("from_step", [0, 4])
def test_a_spare_with_old_steps_gets_the_first_nodes(tmp_path, supervisors, from_step):
    first, second = nodes = two_nodes(tmp_path, supervisors, checkpoints={"keep": 9})
    finish_on(nodes, 12), finish_on(nodes, 16)
    assert second.sealed == [12]
    shutil.copytree(second.root, tmp_path / "earlier", symlinks=True)
    for node in nodes:
        node.launch(from_step, args=["--kind", "plain", "--steps", "8"])
    come_back_as_spare(second.ended("finished"), tmp_path / "earlier", first.ended("finished").state.run_ids)
    for node in nodes:
        node.launch(replacements=stepped_in("b"))
    assert (first.ended("finished").starts, second.ended("finished").sealed) == ([8], [8])


def save_on_every_node(nodes, name):
    path = f'self.out / f"{name}"'
    for script in (node.work / "train.py" for node in nodes):
        source = script.read_text().replace("torch.load(path)", f"torch.load({path})", 1)
        first_only = 'if RANK == 0:\n            torch.save(self.state(step), self.out / "ckpt.pt")'
        script.write_text(source.replace(first_only, f"torch.save(self.state(step), {path})"))


@pytest.mark.parametrize(
    ("rank", "is_replacement"),
    [
        (1, True),
        pytest.param(0, True, marks=pytest.mark.full),
        pytest.param(0, False, marks=pytest.mark.full),
    ],
)
def test_a_host_that_has_a_rank_again_does_not_take_the_run_back(tmp_path, supervisors, rank, is_replacement):
    nodes = two_nodes(tmp_path, supervisors, checkpoints={"keep": 9})
    save_on_every_node(nodes, "ckpt.pt")

    def run_to(steps, **options):
        for node in nodes:  # a spare gets its rank within one start
            node.launch(args=["--kind", "plain", "--steps", str(steps)], start_id="1", **options)
        return [node.ended("finished") for node in nodes]

    assert [node.sealed for node in run_to(4)] == [[4], [4]]
    shutil.copytree(nodes[rank].root, tmp_path / "earlier", symlinks=True)
    run_ids = run_to(12, accept=True)[0].state.run_ids
    come_back_as_spare(nodes[rank], tmp_path / "earlier", run_ids)
    first, second = run_to(16, replacements=stepped_in("ab"[rank]) if is_replacement else ())
    assert (first.starts, first.sealed[-2:], second.sealed[-2:]) == ([12], [12, 16], [12, 16])


@pytest.mark.full
def test_a_node_that_was_sent_a_checkpoint_keeps_up_with_the_first_ones_later_steps(tmp_path, supervisors):
    _, second = nodes = two_nodes(tmp_path, supervisors)
    finish_on(nodes, 4)
    for node in nodes:
        node.launch(args=["--kind", "plain", "--steps", "100000"])
    wait_for(lambda: (second.run.state.first_nodes_step or 0) > 4, 120)
    assert ((second.run.state.first_nodes_step or 0) > 4, second.sealed) == (True, [4])


@pytest.mark.full
@pytest.mark.parametrize(("name", "pattern"), [("rank_{RANK}.pt", "rank_*.pt"), ("ckpt.pt", "ckpt.pt")])
def test_a_host_that_has_another_rank_now_does_not_go_on_from_its_old_shard(
    tmp_path, supervisors, copy_folder, name, pattern
):
    calm = LoopJob(tmp_path / "calm", supervisors, "plain", 2).finish()
    resume = {"checkpoints": f"out/{pattern}", "args": ["--resume_from", "{checkpoint}"]}
    first, second = nodes = two_nodes(
        tmp_path, supervisors, resume=resume, checkpoints={"copy_to": str(copy_folder)}
    )
    save_on_every_node(nodes, name)
    finish_on(nodes, 8)
    come_back_as_spare(first, second.root, second.state.run_ids)
    for node in nodes:
        node.launch(replacements=stepped_in("a"))
    second.ended("finished")
    assert (first.ended("finished").starts, first.weights) == ([8], calm.weights)
    assert "restored the checkpoint of step 8" in first.output


@pytest.mark.full
def test_a_collective_that_ends_as_the_script_exits_does_not_fail_a_finished_run(tmp_path, supervisors):
    job = LoopJob(tmp_path, supervisors, processes=2)
    ending = "        dist.barrier()\n        dist.destroy_process_group()\n"
    late = """        import sys, time
        sys.setswitchinterval(100)  # so gloo's thread has to wait for the GIL
        dist.all_reduce(torch.ones(10**7), async_op=True)
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            pass
"""
    (script := job.work / "train.py").write_text(script.read_text().replace(ending, late))
    assert job.finish().starts == [0]
