"""`checkpoints.copy_to` under the real supervisor: where it is refused, and the copy of the results."""

import hashlib
import json
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.node.supervisor import container
from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.job_spec import EXIT_GAVE_UP, Start
from hostprep.protocol.results_record import FILE_NAME
from tests.node.supervisor.harness import attempts, wait_for
from tests.places import memory_folder

pytestmark = pytest.mark.slow

WRITES = """
out = Path(os.environ["OUT"])
def write(name, text="weights"):
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text(text)
"""
SAVES = "write('final/model.safetensors', f'weights {attempt}'); write('final/config.json')\n"
SAVED = {"final/model.safetensors": "weights 1", "final/config.json": "weights"}
# A file stands where the results' folder belongs.
BLOCKS = (
    "Path(os.environ['COPY'], 'demo').mkdir(exist_ok=True); Path(os.environ['COPY'], 'demo/%s').touch()\n"
)


@pytest.fixture
def copying(job, tmp_path, copy_folder):
    def make(code, **changes):
        fields = {"copy_to": str(copy_folder), "output_dir": str(tmp_path / "out")} | changes
        env = {"OUT": fields["output_dir"], "COPY": fields["copy_to"]} | fields.pop("env", {})
        return job(WRITES + code, env=env, **fields)

    return make


@pytest.fixture
def nodes(tmp_path, copying):
    port, key = free_port(), tmp_path / "peer-key"
    key.write_bytes(os.urandom(32))

    def make(*codes, **changes):
        common = {"hosts": ["a", "b"], "peer_port": port, "peer_key_file": str(key)}
        common |= {"env": {"MASTER_ADDR": "127.0.0.1"}}
        folders = {"workdir": "work", "output_dir": "out", "state_dir": "state"}
        own = [{key: str(tmp_path / host / at) for key, at in folders.items()} for host in "ab"]
        return [copying(code, rank=rank, **own[rank] | common | changes) for rank, code in enumerate(codes)]

    return make


def copied(copy_folder, folder="_outputs"):
    """The text of each file, which the record must list with its checksum."""
    top = copy_folder / "demo" / folder
    files = {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}
    record = json.loads(files.pop(FILE_NAME))
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    assert (record["is_final"], {name: it["sha256"] for name, it in record["files"].items()}) == (
        True,
        digests,
    )
    return files


def lose_the_machine(spec):
    for folder in (spec.workdir, spec.output_dir, spec.state_dir):
        shutil.rmtree(folder)


def test_a_folder_on_the_same_disk_is_refused_and_its_copies_stay(
    supervisors, copying, tmp_path, copy_folder
):
    (earlier := tmp_path / "backup/demo/checkpoint-4").mkdir(parents=True)
    (copy_folder / "link").symlink_to(tmp_path / "backup")
    spec = copying(SAVES, copy_to=str(copy_folder / "link"))
    state = supervisors.start(spec).wait(EXIT_GAVE_UP).state
    assert (state.cause, attempts(spec), earlier.exists()) == ("refused", 0, True)
    assert state.reason.startswith(
        f"checkpoints.copy_to is no backup: {spec.copy_to} and {spec.output_dir} are"
    )
    assert f"Earlier copies stay in {spec.copy_to}/demo" in state.remedy
    assert (state.copied_step, state.copy_problem[:9]) == (None, "no backup")


@pytest.mark.full
@pytest.mark.rclone
@pytest.mark.parametrize("remote", [":local:{}/backup", "near:", "secret:runs"])
def test_a_remote_that_is_a_path_on_the_same_disk_is_refused(supervisors, copying, tmp_path, remote):
    env = {"RCLONE_CONFIG_NEAR_TYPE": "alias", "RCLONE_CONFIG_NEAR_REMOTE": str(tmp_path / "backup")}
    env |= {"RCLONE_CONFIG_SECRET_TYPE": "crypt", "RCLONE_CONFIG_SECRET_REMOTE": "near:inner"}
    spec = copying(SAVES, copy_to=remote.format(tmp_path), env=env)
    assert ("no backup" in supervisors.start(spec).wait(EXIT_GAVE_UP).state.reason, attempts(spec)) == (
        True,
        0,
    )


@pytest.mark.full
def test_it_is_judged_against_the_folder_that_the_script_names(supervisors, copying, copy_folder):
    for named in (
        {"resume_checkpoints": f"{copy_folder}/own/*.pt"},
        {"arguments": [f"--out_dir={copy_folder}/own"]},
    ):
        state = supervisors.start(copying("", **named), str(named)).wait(EXIT_GAVE_UP).state
        assert f"{copy_folder}/own are on the same file system" in state.reason


def test_the_results_are_copied_without_secrets_or_hostpreps_own_files(supervisors, copying, copy_folder):
    others = [
        "_set_aside/run.1/model.bin",
        ".env",
        ".hostprep-probe-0-1",
        "checkpoint-1/model.bin",
        ".cache/token",
    ]
    code = f"""
for name in {others} + ["checkpoint-2/model.bin", "logs/loss.csv"]: write(name)
write("arguments.json", "--token " + os.environ["TOKEN"])
write("../work/samples/1.txt"); write("../work/best.pt"); write("../work/notes.txt")
(out / "dangling").symlink_to("nowhere"); os.mkfifo(out / "pipe")
(out / "state").symlink_to(Path(os.environ["HOSTPREP_STATE_DIR"], "state.json"))
"""
    spec = copying(SAVES + code, outputs=["samples"], secrets=["TOKEN"])
    run = supervisors.start(spec, env={"TOKEN": "hf_123456789"}).wait()

    more = ["checkpoint-2/model.bin", "logs/loss.csv", "_workdir/samples/1.txt", "_workdir/best.pt"]
    assert copied(copy_folder) == SAVED | dict.fromkeys(more, "weights")
    assert (run.state.phase, run.state.results_copied, run.state.reason) == ("finished", True, "")
    assert run.state.copy_warning == f"{copy_folder} is in memory, so a reboot erases it"
    assert f"holds one of the job's secrets: {spec.output_dir}/arguments.json" in run.output


@pytest.mark.full
def test_in_the_folder_of_the_code_only_the_runs_files_are_results(
    supervisors, copying, tmp_path, copy_folder
):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/private.txt").write_text("mine")
    supervisors.start(copying(SAVES, output_dir=str(tmp_path / "work"))).wait()
    assert copied(copy_folder) == SAVED | {"attempts": "x"}


@pytest.mark.full
@pytest.mark.parametrize("end", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_job_whose_results_cannot_be_copied_waits_and_never_trains_again(
    supervisors, copying, copy_folder, end
):
    spec = copying(SAVES + BLOCKS % "_outputs", repairs=1, retries=0)
    run = supervisors.start(spec)
    state = run.wait_for_phase("waiting")
    assert (state.cause, state.results_copied) == ("copy-unreachable", False)
    assert "its results are not copied" in state.reason
    if end:
        run.process.send_signal(end)
        run.process.wait()
        assert run.state.phase != "finished"
    (copy_folder / "demo/_outputs").unlink()
    if end:
        run = supervisors.start(spec, "second" if end == signal.SIGTERM else "first")
    state = run.wait().state
    assert (state.phase, state.copy_problem, attempts(spec), copied(copy_folder)) == (
        "finished",
        "",
        1,
        SAVED,
    )


@pytest.mark.full
def test_without_repairs_it_fails_and_another_place_gets_the_results(supervisors, copying):
    spec = copying(SAVES + BLOCKS % "_outputs")
    assert supervisors.start(spec).wait(EXIT_GAVE_UP).state.cause == "copy-unreachable"
    with memory_folder() as other:
        supervisors.start(replace(spec, copy_to=str(other)), "second").wait()
        assert (attempts(spec), copied(other)) == (1, SAVED)


@pytest.mark.full
def test_results_that_are_gone_before_their_copy_do_not_count_as_copied(supervisors, copying, copy_folder):
    spec = copying(SAVES + BLOCKS % "_outputs", repairs=1)
    run = supervisors.start(spec)
    run.wait_for_phase("waiting")
    shutil.rmtree(spec.output_dir)
    (copy_folder / "demo/_outputs").unlink()
    wait_for(lambda: "no longer in" in run.state.copy_problem)
    assert run.stop().state.phase == "stopped"


@pytest.mark.full
def test_another_runs_results_are_only_ever_set_aside(supervisors, copying, copy_folder):
    supervisors.start(spec := copying(SAVES)).wait()
    lose_the_machine(spec)
    other = copying("write('final/model.safetensors', 'another')")
    assert (supervisors.start(other).wait(EXIT_GAVE_UP).state.cause, attempts(other)) == ("another-run", 0)
    assert copied(copy_folder) == SAVED

    supervisors.start(other, Start("new", from_step=0).token).wait()
    (aside,) = copy_folder.glob("demo/_set_aside/*")
    assert (copied(copy_folder), copied(copy_folder, aside)) == (
        {"final/model.safetensors": "another"},
        SAVED,
    )


@pytest.mark.full
def test_a_run_that_goes_on_replaces_its_own_results_and_mends_their_copy(supervisors, copying, copy_folder):
    code = "write('model.pt', f'weights {attempt}')\nif attempt == 1: write('config.json')"
    supervisors.start(spec := copying(code, resumes_itself=True)).wait()
    (copy_folder / "demo/_outputs/config.json").write_text("damaged")
    supervisors.start(spec, Start("second", accept_changes=True).token).wait()
    assert copied(copy_folder) == {"model.pt": "weights 2", "config.json": "weights"}
    assert not (copy_folder / "demo/_set_aside").exists()


@pytest.mark.full
def test_a_log_that_goes_on_growing_does_not_hold_the_end_up(supervisors, copying, tmp_path, copy_folder):
    (tmp_path / "out").mkdir()
    run = supervisors.start(copying(SAVES))
    with open(tmp_path / "out/tee.log", "a", buffering=1) as log:
        while run.process.poll() is None:
            log.write("a line\n" if log.tell() < 2**20 else "")
            os.utime(log.fileno())
    assert (run.wait().state.phase, copied(copy_folder).keys() - SAVED.keys()) == ("finished", {"tee.log"})


@pytest.mark.full
def test_a_folder_that_each_node_has_for_itself_is_refused(supervisors, nodes):
    first, second = nodes("", "")
    with memory_folder() as own:
        runs = [supervisors.start(spec) for spec in (first, replace(second, copy_to=str(own)))]
        for run in runs:
            assert "does not see what a writes to" in run.wait(EXIT_GAVE_UP).state.reason
    assert (attempts(first), attempts(second)) == (0, 0)


@pytest.mark.full
@pytest.mark.parametrize("is_shared", [False, True])
def test_each_node_copies_what_the_first_lacks(supervisors, nodes, tmp_path, copy_folder, is_shared):
    shared = {"output_dir": str(tmp_path / "out")} if is_shared else {}
    specs = nodes(SAVES, "time.sleep(1); write('final/config.json'); write('shard-1.pt')", **shared)
    for run in [supervisors.start(spec) for spec in specs]:
        assert run.wait().state.results_copied
    own = {"shard-1.pt": "weights"}
    assert copied(copy_folder) == (SAVED | own if is_shared else SAVED)
    assert (
        sorted(os.listdir(copy_folder / "demo")) == ["_outputs", "_outputs.node-1"][: 1 if is_shared else 2]
    )
    assert is_shared or copied(copy_folder, "_outputs.node-1") == own


@pytest.mark.full
def test_no_node_finishes_before_all_have_copied(supervisors, nodes, copy_folder):
    specs = nodes(SAVES, "write('shard-1.pt')\n" + BLOCKS % "_outputs.node-1", repairs=1)
    runs = [supervisors.start(spec) for spec in specs]
    assert "waiting for b" in runs[0].wait_for_phase("waiting").reason
    assert [run.stop().state.phase for run in runs] == ["stopped"] * 2
    (copy_folder / "demo/_outputs.node-1").unlink()
    runs = [supervisors.start(spec, "second") for spec in specs]
    assert [(run.wait().state.phase, attempts(run.spec)) for run in runs] == [("finished", 1)] * 2
    assert copied(copy_folder, "_outputs.node-1") == {"shard-1.pt": "weights"}


@pytest.mark.full
@pytest.mark.parametrize("lost", [0, 1])
def test_a_node_that_is_lost_before_the_copy_has_the_job_launched_again(
    supervisors, nodes, copy_folder, lost
):
    codes = ["write('loss.log')\n"] * 2
    codes[lost] += (
        f"if Path({str(copy_folder)!r}, 'block').exists(): " + BLOCKS % ("_outputs", "_outputs.node-1")[lost]
    )
    (copy_folder / "block").touch()
    specs = nodes(*(code + f"write('{rank}.log')" for rank, code in enumerate(codes)), repairs=1)
    runs = [supervisors.start(spec) for spec in specs]
    assert runs[lost].wait_for_phase("waiting").cause == "copy-unreachable"
    runs[lost].process.kill()
    runs[lost].process.wait()
    lose_the_machine(specs[lost])
    for blocker in (copy_folder / "block", *filter(Path.is_file, copy_folder.glob("demo/_outputs*"))):
        blocker.unlink()
    runs[lost] = supervisors.start(specs[lost])
    assert [run.wait(seconds=60).state.phase for run in runs] == ["finished"] * 2
    assert ("0.log" in copied(copy_folder), "1.log" in copied(copy_folder, "_outputs.node-1")) == (True, True)


@pytest.mark.parametrize("written", ["{}", ":local:{}"])
def test_a_container_gets_the_folder_of_the_copies(copying, copy_folder, machine, written):
    spec = copying("", copy_to=written.format(copy_folder), image="python")
    Path(spec.state_dir).mkdir()
    argv, _ = container.command(spec, {}, machine)
    assert f'--mount="type=bind","source={copy_folder}","target={copy_folder}"' in argv


@pytest.mark.full
def test_a_secret_that_is_no_credential_keeps_no_file_of_the_model_out(supervisors, copying, copy_folder):
    secrets = {"BASE_MODEL": "acme/llama-3", "PIN_KEY": "12345678", "TOKEN": 'hf_1234"5/6789\n'}
    code = """
import json, urllib.parse
write("final/model.safetensors"); write("final/adapter_config.json", "acme/llama-3")
write("final/tokenizer.json", "123456789")
token = os.environ["TOKEN"].strip()
write("run_config.json", json.dumps(token)); write("args.pkl", token)
write("urls.txt", urllib.parse.quote(token, safe="")); write("names.txt", "acme/llama-3")
"""
    supervisors.start(copying(code, secrets=list(secrets)), env=secrets).wait()
    assert set(copied(copy_folder)) == {
        f"final/{name}" for name in ("model.safetensors", "adapter_config.json", "tokenizer.json")
    }


@pytest.mark.full
@pytest.mark.parametrize(
    ("code", "results", "others"),
    [
        pytest.param(
            "for n in (9, 10): write(f'../work/own/checkpoint-{n}/model.bin'); write(f'checkpoint-{n}')",
            ["_workdir/own/checkpoint-10/model.bin", "checkpoint-10"],
            ["_workdir/own/checkpoint-9/model.bin", "checkpoint-9"],
            id="only checkpoints",
        ),
        pytest.param(
            "for at in [*(f'epoch-{n}.pt' for n in range(210)), 'z/model.bin']: write(f'../work/own/{at}')",
            ["_workdir/own/z/model.bin"],
            [],
            id="more saves than the state lists",
        ),
        pytest.param(
            "for at in ('model.bin', 'config.json', 'vocab.txt', 'notes.txt'): write(f'../work/{at}')",
            ["_workdir/model.bin", "_workdir/config.json", "_workdir/vocab.txt"],
            ["_workdir/notes.txt"],
            id="beside the code",
        ),
        pytest.param(
            "for at in ('a/net.onnx', 'b/forest.joblib', 'c/rows.tar'): write(f'../work/{at}')\n"
            "for at in ('final', 'd/model.tar'): write(f'../work/{at}', 'PK\\3\\4\\0 model/data.pkl')",
            ["_workdir/a/net.onnx", "_workdir/b/forest.joblib", "_workdir/final", "_workdir/d/model.tar"],
            ["_workdir/c/rows.tar"],
            id="under another name",
        ),
        pytest.param(
            "for at in ('final', 'data'): (out.parent / at).mkdir(); (out / at).symlink_to(out.parent / at)\n"
            "write('final/model.bin'); write('final/config.json'); write('data/rows.txt')",
            ["final/model.bin", "final/config.json"],
            ["data/rows.txt"],
            id="behind a link",
        ),
    ],
)
def test_the_model_is_copied_wherever_the_script_leaves_it(
    supervisors, copying, copy_folder, code, results, others
):
    supervisors.start(copying(code)).wait()
    assert copied(copy_folder).keys() & {*results, *others} == set(results)


@pytest.mark.full
@pytest.mark.skipif(not (os.geteuid() or shutil.which("setpriv")), reason="root reads everything")
def test_what_the_job_could_never_read_does_not_hold_the_end_up(supervisors, copying, tmp_path, copy_folder):
    for name in ("lost+found", "theirs"):
        (tmp_path / "out" / name).mkdir(mode=0, parents=True)
    (tmp_path / "out/theirs.txt").touch(mode=0)
    as_a_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    supervisors.start(copying(SAVES), python=[*as_a_user, sys.executable]).wait()
    assert copied(copy_folder) == SAVED


@pytest.mark.full
def test_an_output_dir_that_the_script_does_not_use_refuses_nothing(
    supervisors, copying, tmp_path, copy_folder
):
    for folder in ("work", "backup"):
        (tmp_path / folder).mkdir()
    for folder, status in ((tmp_path / "own", EXIT_GAVE_UP), (copy_folder / "own", 0)):
        (tmp_path / "work/train.py").write_text(f"arguments = dict(output_dir={str(folder)!r})")
        spec = copying("", command=[sys.executable, "train.py"], copy_to=str(tmp_path / "backup"))
        supervisors.start(spec, str(status)).wait(status)
