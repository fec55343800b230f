"""Real runs that go on from the checkpoints of whichever node is left."""

import json
import shutil
from dataclasses import replace

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.runtime.runs import make_spec, resumed_steps, slow
from tests.runtime.thread_ranks import overwrite_end, set_aside
from tests.runtime.toy_job import warm_server
from tests.runtime.toy_nodes import ToyNodes

pytestmark = pytest.mark.training

# Each rank has its own dropout, so the weights come out the same only with every rank's random state.
COMMON = """
    RANK, NODES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    def die():
        torch.distributed.barrier() if NODES > 1 else None
        kill()
    def draw():
        with open("drawn.log", "a") as log:
            log.write(f"{torch.rand(()).item()} {random.random()}\\n")
    class Noisy(Line):
        def forward(self, x, labels):
            draw()
            return super().forward(torch.nn.functional.dropout(x, 0.3, self.training), labels)
    def finish(tag, model):
        with open("weights.log", "a") as log:
            log.write(json.dumps([tag, [each.tolist() for each in model.parameters()]]) + "\\n")
    def fit(tag="a", model=None, **settings):
        made = trainer(tag=tag, model=model or Noisy(), **{"batch": 6 // NODES, **settings})
        torch.manual_seed(RANK)
        made.train()
        finish(tag, made.model)
        return made.model
"""
TRAINER = "fit(at=AT)"
WEIGHTED = """
    class Weighted(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.WeightedRandomSampler(range(1, 31), 30, generator=torch.Generator())
    sys.modules["toy"].Trainer = Weighted
    fit(at=AT)
"""
LOOP = """
    from accelerate import Accelerator
    from hostprep_loop import Loop
    accelerator, model = Accelerator(cpu=True), Noisy()
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(rows_of(range(30)), batch_size=3, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    torch.manual_seed(RANK), random.seed(0)
    with Loop(accelerator, steps=10, save_steps=2) as loop:
        for batch in loop.batches(loader):
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step(), optimizer.zero_grad()
            note_step("a", loop.step + 1, 0)
            if loop.step + 1 in AT:
                wait_for_seals(OUT), die()
            loop.advance(loss)
    finish("a", model)
"""
LIGHTNING = """
    import lit
    class Dies(lit.pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            draw()
            if trainer.global_step + 1 in AT:
                wait_for_seals(OUT), die()
    model = lit.Net()
    torch.manual_seed(RANK)
    launch = {"num_nodes": NODES, "devices": 1, "strategy": "ddp"}
    made = lit.trainer(Dies(), lit.every(2), max_epochs=-1, max_steps=10, **launch)
    lit.fit(made, model, lit.loader(lit.Rows(30)))
"""
ADAPTER = """
    import peft, transformers
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.3)) if "IS_ADAPTER" in dir() else model
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) + n) for n in range(30)]
    fit(model=model, rows=rows, at=AT)
"""
SCRIPTS = {
    "trainer": TRAINER,
    "sampler": WEIGHTED,
    "pretrained": ADAPTER,
    "adapter": f"IS_ADAPTER = True{ADAPTER}",
    "loop": LOOP,
    "lightning": LIGHTNING,
}


def script(code, dies_at=None):
    return f"{COMMON}\n    AT = dict.fromkeys({[dies_at]}, die)\n    {code}"


@pytest.fixture(scope="module")
def warm_with_lightning():
    """Only what the warm Python has imported is hooked."""
    with warm_server("lightning.pytorch", "transformers.trainer") as address:
        yield address


@pytest.fixture
def nodes(request, tmp_path, supervisors):
    warm = "warm_with_lightning" if "lightning" in request.node.name else "warm_python"
    return ToyNodes(tmp_path, supervisors, request.getfixturevalue(warm))


def keep_only_own_ranks_files(node, rank):
    """As releases left a part before nodes gave each other their small files."""
    for checkpoint in node.out.glob("checkpoint-*"):
        sealed = manifest.read_manifest(checkpoint)
        others = [
            name for name in sealed.files if name.rpartition(".")[0][-2:] in (f"_{1 - rank}", f"-{1 - rank}")
        ]
        for name in others:
            (checkpoint / name).unlink()
        files = {name: file for name, file in sealed.files.items() if name not in others}
        progress = {name: value for name, value in sealed.progress.items() if name != "launches"}
        manifest.write_manifest(checkpoint, replace(sealed, files=files, ranks=[rank], progress=progress))


@pytest.mark.parametrize(
    ("kind", "after"),
    [
        ("trainer", "cb"),
        slow("trainer", "ac"),
        slow("trainer", "bc"),
        *(slow(it, "cb") for it in list(SCRIPTS)[1:]),
    ],
)
def test_a_replaced_node_changes_nothing(nodes, kind, after):
    calm = nodes.run("xy", script(SCRIPTS[kind])).weights
    run_ids = nodes.run("ab", script(SCRIPTS[kind], 7), "failed").states[0].run_ids

    nodes.run(after, script(SCRIPTS[kind]))

    assert (nodes.steps[0], nodes.weights) == (("a", 7), calm)
    assert f"from {min(after)} to c (there, it is missing)" in nodes.output
    assert [state.run_ids for state in nodes.states] == [run_ids] * 2
    assert "WARNING" not in nodes.output
    assert "random numbers" not in nodes.output


@pytest.mark.full
@pytest.mark.parametrize("kind", ["trainer", "loop", "lightning"])
def test_without_the_lost_ranks_random_state_each_rank_gets_a_stream_of_its_own(nodes, kind):
    nodes.run("ab", script(SCRIPTS[kind], 7), "failed")
    keep_only_own_ranks_files(nodes["b"], 1)
    earlier = {number for name in "ab" for number in nodes.read(name, "drawn.log").split()}
    (nodes["b"].work / "drawn.log").unlink()

    nodes.run("cb", script(SCRIPTS[kind]))

    assert nodes.steps[0] == ("a", 7)
    assert "lacks the random state of rank 0, so the random numbers differ" in nodes.output
    first, second = (nodes.read(name, "drawn.log").split() for name in "cb")
    assert set(first[::2]).isdisjoint(second[::2])
    assert first[1::2] == second[1::2]  # Python's, which the script has seeded alike
    assert earlier.isdisjoint(first + second)


@pytest.mark.full
@pytest.mark.parametrize("after", ["b", "cbd"])
def test_the_job_goes_on_with_fewer_nodes_or_more(nodes, after):
    nodes.run("ab", script(TRAINER, 7), "failed")
    assert nodes.run(after, script(TRAINER)).steps == [("a", step) for step in range(7, 11)]


@pytest.mark.full
def test_a_node_whose_disk_comes_back_blank_gets_the_checkpoint(nodes):
    nodes.run("ab", script(TRAINER, 7), "failed")
    shutil.rmtree(nodes["a"].out)
    assert nodes.run("ab", script(TRAINER, 9), "failed").steps[0] == ("a", 7)

    for name in "ab":
        shutil.rmtree(nodes[name].out)
    assert nodes.run("ab", script(TRAINER), "failed").steps == []
    assert {state.cause for state in nodes.states} == {"no-checkpoint"}


@pytest.mark.full
def test_a_new_first_node_does_not_begin_again_where_the_survivor_has_lost_its_checkpoints(nodes):
    nodes.run("ab", script(TRAINER, 3), "failed")
    overwrite_end(nodes["b"].out / "checkpoint-2/model.safetensors")
    assert nodes.run("cb", script(TRAINER), "failed").steps == []
    assert "missing on c, and model.safetensors has the wrong checksum on b" in nodes.states[0].reason
    assert "put a node that has one back" in nodes.states[0].reason
    shutil.rmtree(nodes["b"].out / "checkpoint-2")
    assert nodes.run("cb", script(TRAINER), "failed").steps == []


@pytest.mark.full
@pytest.mark.parametrize("second", ["OUT", "OUT + '/second'"])
def test_a_new_first_node_passes_through_the_stages(nodes, second):
    code = f"fit('b', fit(max_steps=4), folder={second}, learning_rate=0.002, at=AT)"
    calm = nodes.run("xy", script(code)).weights
    nodes.run("ab", script(code, 7), "failed")
    assert nodes.run("cb", script(code)).steps == [("b", step) for step in range(7, 11)]
    assert nodes.weights == calm


@pytest.mark.full
def test_the_best_checkpoint_comes_along_and_outlasts_the_pruning(nodes):
    code = """
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "more": {"eval_dataset": rows_of(range(6))}}
    fit(at=AT, save_total_limit=2, learning_rate=0.002, **best, **evaluation)
    """
    calm = nodes.run("xy", script(code)).weights
    nodes.run("ab", script(code, 7), "failed")
    nodes.run("cb", script(code))
    assert nodes.weights == calm
    assert steps_in(nodes["b"].out) == steps_in(nodes["c"].out) == [2, 10]
    state = json.loads((nodes["c"].out / "checkpoint-10/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(nodes["c"].out / "checkpoint-2")


@pytest.mark.full
@pytest.mark.parametrize(("dies_at", "resumed"), [(3, 2), (5, 4)])
def test_a_node_that_returns_does_not_bring_back_steps_that_were_given_up(nodes, dies_at, resumed):
    lower = "fit(at=AT, learning_rate=0.001)"
    nodes.run("ab", script(TRAINER, 9), "failed")
    assert nodes.run("cb", script(lower, dies_at), "failed", from_step=2).steps[0] == ("a", 3)

    nodes.run("ab", script(lower), accept=resumed == 2)

    assert nodes.steps[0] == ("a", resumed + 1)
    assert set_aside(nodes["a"].out) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]


@pytest.mark.full
def test_a_node_that_returns_catches_up_and_does_not_end_a_run_that_was_made_longer(nodes):
    nodes.run("ab", script(LOOP))
    longer = LOOP.replace("steps=10", "steps=16")
    nodes.run("cb", script(longer, 13), "failed")
    assert nodes.run("ab", script(longer)).steps == [("a", step) for step in range(13, 17)]


@pytest.mark.full
@pytest.mark.parametrize("other", ["given up", "tried out"])
def test_a_first_node_with_another_run_is_refused_and_then_set_aside(nodes, other):
    if other == "given up":
        nodes.run("ab", script(TRAINER, 9), "failed")
        nodes.run("cb", script(TRAINER, 5), "failed", from_step=0)
    else:
        nodes.run("cb", script(TRAINER, 5), "failed")
        nodes.run("a", script(TRAINER, 3), "failed")
    before = steps_in(nodes["a"].out)

    nodes.run("ab", script(TRAINER), "failed")
    assert (nodes.states[0].cause, steps_in(nodes["a"].out)) == ("another-run", before)
    assert " on a belongs to run" in nodes.states[0].reason
    assert "go on from its own (checkpoint-4 on b)" in nodes.states[0].reason

    assert nodes.run("ab", script(TRAINER), accept=True).steps[0] == ("a", 5)
    assert len(set_aside(nodes["a"].out)) == len(before)


@pytest.mark.full
def test_kills_during_a_transfer_of_many_pieces_and_just_after_it_do_no_harm(nodes):
    code = """
    from _hostprep_runtime.ranks import StoreRanks
    from _hostprep_runtime.run.stage import RunStage
    receive, sizes = StoreRanks.receive, []
    def receive_until_killed(*call):
        sizes.append(len(data := receive(*call)))
        Path("received.log").write_text(str(sum(sizes)))
        return kill() if "WHEN" == "during" and sum(sizes) > 2e7 else data
    StoreRanks.receive = receive_until_killed
    if "WHEN" == "after":
        RunStage._hold_against = lambda *_: die()
    fit(model=Noisy(width=5_000_000), batch=1, max_steps=4, at=AT)
    """
    nodes.run("ab", script(code, 3), "failed")
    sealed = manifest.read_manifest(nodes["b"].out / "checkpoint-2")

    nodes.run("cb", script(code.replace("WHEN", "during")), "failed")
    assert steps_in(nodes["c"].out) == []
    nodes.run("cb", script(code.replace("WHEN", "after")), "failed")
    assert 0 < int(nodes.read("c", "received.log")) < sealed.size - 1e7
    assert manifest.read_manifest(nodes["c"].out / "checkpoint-2") == sealed

    assert nodes.run("cb", script(code)).steps == [("a", 3), ("a", 4)]


@pytest.mark.full
def test_zero_shards_wait_for_their_node(tmp_path, supervisors):
    def start(name, rank, token):
        faults = {"FAULTS": "kill:7" if token == "first" else ""}
        spec = make_spec(tmp_path / name, "zero2", faults, processes=1, node=rank, port=port, retries=0)
        return supervisors.start(spec, token)

    port = free_port()
    for run in [start("lost", 0, "first"), start("left", 1, "first")]:
        assert "one lost node loses the run" in run.wait(EXIT_GAVE_UP).output

    for run in [start("new", 0, "second"), start("left", 1, "second")]:
        reason = run.wait(EXIT_GAVE_UP).state.reason
        assert "the shards of rank 0 (it is missing on a)" in reason
        assert reason.index("Bring back the node") < reason.index("a copy") < reason.index("--from-step 0")
    assert (steps_in(tmp_path / "left/out"), set_aside(tmp_path / "left/out")) == ([4], [])

    shutil.copytree(tmp_path / "lost/out/checkpoint-4", tmp_path / "new/out/checkpoint-4")
    for run in [start("new", 0, "third"), start("left", 1, "third")]:
        assert resumed_steps(run.wait()) == [4]


def replaced(old, new):
    return [{"time": 1, "old": old, "new": new, "rank": 0, "reason": "it was gone"}]


def test_a_lone_node_that_was_replaced_does_not_take_the_run_back(nodes, copy_folder):
    common = {"copy_to": str(copy_folder)}
    nodes.run("a", script(TRAINER, 5), "failed", deployment="1", **common)
    nodes.run("b", script(TRAINER, 9), "failed", deployment="2", replacements=replaced("a", "b"), **common)

    (state,) = nodes.run("a", script(TRAINER), "failed", deployment="1", **common).states
    assert (state.cause, nodes.steps) == ("taken", [])
    assert "`hostprep job remove demo --limit a`" in state.reason
    assert nodes.run("a", script(TRAINER), deployment="3", **common).steps[0][1] > 5


def test_ranks_stop_at_their_next_save_once_a_later_launch_has_sealed(nodes):
    overtaken = """
    def overtake():
        wait_for_seals(OUT)
        with open(path := f"{OUT}/checkpoint-4/hostprep-manifest.json") as file:
            sealed = json.load(file)
        sealed["progress"]["launches"].append([10**14, 2])
        with open(path, "w") as file:
            json.dump(sealed, file)
    fit(at={5: overtake})
    """
    (state,) = nodes.run("a", script(overtaken), "failed").states
    assert (state.cause, max(steps_in(nodes["a"].out))) == ("taken", 4)


@pytest.mark.full
def test_an_earlier_run_on_a_spare_does_not_keep_it_from_stepping_in(nodes):
    nodes.run("cx", script(TRAINER, 9), "failed")
    (nodes["c"].root / "state/state.json").unlink()
    calm = nodes.run("yz", script(TRAINER)).weights
    nodes.run("ab", script(TRAINER, 5), "failed")

    nodes.run("cb", script(TRAINER), replacements=replaced("a", "c"))

    assert (nodes.steps[0], nodes.weights) == (("a", 5), calm)
    assert "checkpoint-8" in set_aside(nodes["c"].out)
