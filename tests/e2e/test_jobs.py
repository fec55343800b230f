"""Jobs under their unit."""

import json
import re
import shutil

import pytest

from hostprep.assets import STARTER
from hostprep.protocol.manifest import fingerprint, read_manifest
from tests.e2e.jobs import state_of, wait_for_checkpoint, wait_for_phase, weights
from tests.e2e.operator import Operator, findings, names
from tests.lab import Lab, wait_until
from tests.stand_ins.hardware import bus, devices
from tests.stand_ins.wheels import write_wheel

pytestmark = pytest.mark.lab

# A stand-in for training: it notes each start, then runs until a file tells it how to end.
WORKER = """
import json, os, pathlib, re, sys, time
out = pathlib.Path(os.environ["HOSTPREP_OUTPUT_DIR"])
start = {"argv": sys.argv[1:], "env": dict(os.environ), "uid": os.getuid(), "code": %d}
start["capabilities"] = re.findall(r"CapPrm:\\s*(\\w+)", open("/proc/self/status").read())
with open(out / "starts", "a") as starts:
    print(json.dumps(start), file=starts)
print("token is", os.environ.get("HF_TOKEN"))
while not (out / "end").exists():
    time.sleep(0.1)
sys.exit(int((out / "end").read_text()))
"""
WORKER_JOB = (
    "name: demo\ncommand: [python3, worker.py]\npython: /usr/bin/python3\nretries: 0\noutput_dir: out\n"
    "resume: self\n"
)
OUT = "/data/jobs/demo/out"


def starts(node, count):
    def noted():
        lines = node.run(f"cat {OUT}/starts", check=False).stdout.splitlines()
        return len(lines) >= count and [json.loads(line) for line in lines]

    return wait_until(noted, 60, f"start {count}")


def job_state(operator, status=0):
    return operator.hosts("job status demo", status)["node1"]["jobs"][0]["state"]


def test_a_job_gets_its_folder_arguments_and_secrets_and_nothing_else(operator, node):
    arguments = ["two words", "$HOME", "100%n", "{{ 7*7 }}", 'it\'s "so"', "", "3.10", "no"]
    operator.write("job.yaml", f"{WORKER_JOB}args: {json.dumps(arguments)}\nsecrets: [HF_TOKEN]\n")
    operator.write("worker.py", WORKER % 1)
    for name in (".env", ".git/config", "big.bin", "pkg/kept.py", "pkg/scratch.log"):
        operator.write(name, "x")
    operator.write(".gitignore", "*.bin\n.state/\n.cache/\n")
    operator.write("pkg/.hostprepignore", "*.log\n")
    assert "HF_TOKEN is not set" in operator.run("job start job.yaml", status=2).stderr

    said = operator.run("job start job.yaml", env={"HF_TOKEN": "hf_hush_hush"}).said

    (start,) = starts(node, 1)
    assert start["argv"] == arguments
    assert (start["uid"], start["env"]["HF_TOKEN"]) == (node.host.user("trainer").uid, "hf_hush_hush")
    copied = node.run("cd /data/jobs/demo && find . -type f -not -path './out/*' | sort").stdout.split()
    assert copied == ["./.gitignore", "./job.yaml", "./pkg/.hostprepignore", "./pkg/kept.py", "./worker.py"]
    assert "job demo is running" in wait_until(
        lambda: node.run("systemd-inhibit --list").stdout, 30, "logind"
    )
    assert start["capabilities"] == ["0" * 16]
    logs = operator.run("job logs demo").stdout
    assert "token is" in logs
    controller = "".join(log.read_text() for log in operator.folder.rglob("ansible.log"))
    assert "hf_hush_hush" not in said + logs + controller + node.run("journalctl --all").stdout
    holders = node.run("grep -rl hf_hush_hush /etc /var/lib/hostprep /home /root /tmp").stdout.split()
    assert holders == ["/var/lib/hostprep/jobs/demo/secrets.json"]
    assert node.host.file(holders[0]).mode == 0o400


def test_apply_starts_a_job_once_and_never_restarts_it(operator, node):
    apply = "apply --only job"
    operator.write("job/job.yaml", WORKER_JOB)
    operator.write("job/worker.py", WORKER % 1)
    operator.configure("jobs: [job/job.yaml]")
    operator.run(apply)
    starts(node, 1)

    operator.write("job/worker.py", WORKER % 2)
    running = operator.hosts(apply)["node1"]
    assert running["changes"] == []
    assert "files have changed" in running["notes"][0]["reason"]

    unit = "/etc/systemd/system/hostprep-job@demo.service"
    node.run(f"echo '# edited' >> {unit}")
    assert names(operator.hosts(apply)["node1"]["changes"]) == {unit}

    operator.run("job stop demo")
    node.reboot()
    assert operator.hosts(apply)["node1"]["changes"] == []
    assert job_state(operator) == "stopped"
    assert "hostprep" not in node.run("systemd-inhibit --list").stdout
    assert len(starts(node, 1)) == 1
    assert node.host.service(
        "hostprep-job@demo"
    ).is_enabled  # or a start by hand would be taken for the boot's

    operator.run("job start job/job.yaml")
    assert starts(node, 2)[1]["code"] == 2
    node.reboot()
    starts(node, 3)

    node.run(f"echo 5 > {OUT}/end")
    wait_for_phase(node, "demo", "failed")
    node.reboot()
    assert operator.hosts(apply)["node1"]["changes"] == []
    assert job_state(operator, status=1) == "failed"
    assert "status 5" in findings(operator.hosts("doctor", status=1)["node1"])["jobs.failed"]["evidence"][0]

    node.run(f"echo 0 > {OUT}/end")
    operator.run("job start job/job.yaml")
    wait_for_phase(node, "demo", "finished")
    node.reboot()
    node.run("systemctl start hostprep-job@demo")
    assert operator.hosts(apply)["node1"]["changes"] == []
    assert "is finished" in operator.run("job start job/job.yaml").stderr
    assert len(starts(node, 4)) == 4

    assert "would overwrite" in operator.run("job restart job/job.yaml", status=2).stderr
    operator.run("job restart job/job.yaml --accept-changes")
    starts(node, 5)
    operator.run("job remove demo")
    assert not node.host.file(unit).exists
    assert len(starts(node, 5)) == 5
    assert "no job 'demo'" in operator.run("job status demo", status=2).stderr


@pytest.mark.full
def test_a_running_job_is_not_harmed_by_mistakes_around_it(lab, operator):
    first, second = (lab.container(name, preinstalled=True) for name in ("node1", "node2"))
    operator.manage(first, second)
    first.run("install -d -m 750 /data/runs")
    operator.write("worker.py", WORKER % 1)
    operator.write("job.yaml", WORKER_JOB)
    operator.run("apply --only training")
    operator.run("job start job.yaml")
    starts(first, 1)

    for text, said in (("hosts: node2", "still running on node1"), ("user: admin", "has run as trainer")):
        operator.write("job.yaml", WORKER_JOB + text)
        assert said in operator.run("job restart job.yaml", status=1).stdout
    assert "job demo could not save" in operator.run("rollback --to start --limit node1").stdout
    assert first.host.file("/data/runs").user == "trainer"
    assert (job_state(operator), len(starts(first, 1))) == ("running", 1)

    first.run("truncate -s 9 /var/lib/hostprep/jobs/demo/state/state.json")
    operator.run("job stop demo")
    first.power_off()
    operator.manage(second, first)
    operator.write("job.yaml", WORKER_JOB)
    assert "may be running it" in operator.run("job start job.yaml --timeout 2", status=1).stdout


def test_a_job_that_cannot_run_is_refused_with_the_reason(lab, operator):
    h100 = {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
    node = lab.container("node1", preinstalled=True, pci={"0000:17:00.0": h100})
    operator.manage(node)
    operator.write("job.yaml", "name: demo\ncommand: [sleep, 9]\npython: /opt/gone/bin/python\nuser: ghost")

    said = operator.run("job start job.yaml", status=1).stdout

    assert all(cause in said for cause in ("no user ghost", "no /opt/gone/bin/python", "GPUs are not usable"))
    assert not node.host.file("/var/lib/hostprep").exists


def test_an_environment_is_built_once_and_shared(lab, operator):
    node = lab.container("node1", preinstalled=True, training=True)
    operator.manage(node)
    job = "name: %s\ncommand: [python, -c, 'import tqdm; print(tqdm.__file__)']\nrequirements: [%s]"
    operator.write("a/job.yaml", job % ("a", "tqdm, no-such-wheel"))
    assert (
        "nothing for the requirement no-such-wheel" in operator.run("job start a/job.yaml", status=1).stdout
    )

    for name in "ab":
        operator.write(f"{name}/job.yaml", job % (name, "tqdm>=4"))
    assert "with pip" in operator.run("job start a/job.yaml").stderr
    assert "with pip" not in operator.run("job start b/job.yaml").stderr
    wait_for_phase(node, "b", "finished")
    assert "/var/lib/hostprep/envs/" in operator.run("job logs b").stdout
    assert re.fullmatch(r"tqdm==\S+\n", node.run("cat /data/runs/b/hostprep-requirements.lock").stdout)


@pytest.mark.full
def test_torch_comes_from_the_index_for_the_gpu_and_a_new_node_gets_the_versions_of_the_first(lab, operator):
    index = operator.folder / "index"
    write_wheel(index / "builds/rocm7.2/torch", "torch", "2.0+rocm7.2")
    write_wheel(index / "pypi/torch", "torch", "2.1")
    write_wheel(index / "pypi/peft", "peft", "1")
    nodes = [
        lab.container(
            name,
            preinstalled=True,
            pci=bus([card | {"driver": "amdgpu"} for card in devices(1, "0x74a1", "0x120000", "0x1002")]),
            binds={index: "/srv/index"},
        )
        for name in ("node1", "node2")
    ]
    for node in nodes:
        node.run("cat > /etc/pip.conf", input="[global]\nindex-url = file:///srv/index/pypi\n")
    operator.manage(*nodes)
    operator.configure("catalog: {torch: {url: 'file:/srv/index/builds'}}")
    for count in (1, 2):
        job = "name: demo\ncommand: ['true']\nrequirements: [torch, peft]"
        operator.write("job/job.yaml", f"{job}\nnodes: {count}")
        operator.run("job restart job/job.yaml")
        wait_for_phase(nodes[count - 1], "demo", "finished")
        write_wheel(index / "pypi/peft", "peft", "2")
    locks = [node.run("cat /data/runs/demo/hostprep-requirements.lock").stdout for node in nodes]
    assert locks == ["peft==1\ntorch==2.0+rocm7.2\n"] * 2


@pytest.mark.full
def test_fetch_brings_any_file_once_and_none_that_the_jobs_user_could_not_read(operator, node):
    operator.write("job/job.yaml", WORKER_JOB)
    operator.write("job/worker.py", WORKER % 1)
    operator.run("job start job/job.yaml")
    files = "mkdir -p final checkpoint-4 && touch empty checkpoint-4/x && echo 1 > 'final/{{ a }} $b\né'"
    node.run(
        f"cd {OUT} && runuser -u trainer -- sh", input=f"umask 77; {files}; head -c 300M /dev/urandom > big"
    )
    sums = "find . -type f -not -path './checkpoint-*' -not -path './.hostprep*' -exec sha256sum {} + | sort"

    first = operator.hosts("job fetch demo")["node1"]

    assert (
        operator.lab.run(["sh", "-c", sums], cwd=operator.folder / "demo").stdout
        == node.run(f"cd {OUT} && {sums}").stdout
    )
    assert (len(first["files"]), operator.hosts("job fetch demo")["node1"]["size"]) == (4, 0)
    assert node.run("ls /run/hostprep-fetch").stdout == ""
    assert "not from a fetch" in operator.run("job fetch demo job", status=2).stderr
    node.run(f"ln -s /etc/shadow {OUT}/link")
    assert operator.hosts("job fetch demo", status=3)["node1"]["left_out"] == ["link"]
    assert not (operator.folder / "demo/link").exists()


class TestRealTraining:
    """accelerate with 2 CPU ranks, and the starter's script as `hostprep init` writes it."""

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        with Lab() as lab:
            site = Operator(lab, tmp_path_factory.mktemp("site"))
            site.nodes = [lab.container("node1", preinstalled=True, training=True)]
            site.manage(*site.nodes)
            shutil.copytree(STARTER / "job", site.folder / "job")
            site.run("apply")
            yield site

    @staticmethod
    def start(site, name, settings, pause=0):
        arguments = f"[--steps, 24, --save_steps, 4, --pause, {pause}]"
        site.write(
            "job/job.yaml",
            f"name: {name}\nscript: train.py\npython: /opt/venv/bin/python\nargs: {arguments}\n{settings}",
        )
        site.run("job start job/job.yaml")

    @pytest.mark.parametrize(("name", "strategy"), [("ddp", ""), ("zero2", "deepspeed: zero2")])
    def test_a_killed_job_ends_with_the_weights_of_an_undisturbed_one(self, site, name, strategy):
        node, settings = site.nodes[0], f"processes: 2\n{strategy}"
        self.start(site, f"{name}-calm", settings)
        undisturbed = weights(node, f"{name}-calm")

        self.start(site, name, settings, pause=0.4)
        wait_for_checkpoint(node, name, 4)
        node.run(f"systemctl kill --signal=KILL hostprep-job@{name}")

        assert weights(node, name) == undisturbed
        log = site.run(f"job logs {name} -n 1000").stdout
        assert state_of(node, name)["restarts"] == 1, log
        assert re.search(r"resuming from \S*checkpoint-\d+", log)
        shards = node.run(
            f"find /data/runs/{name}/checkpoint-24 -name '*zero_pp_rank_*optim*'"
        ).stdout.split()
        assert len(shards) == (2 if strategy else 0)

    @pytest.mark.full
    def test_status_checkpoints_a_rewind_and_a_fetch(self, site):
        node = site.nodes[0]
        self.start(site, "daily", "checkpoints: {keep: 9}", pause=0.5)
        watched = site.run("job status daily --watch").stdout
        assert re.search(r"loss +[\d.]+  █\S+\n  speed .* left\n  training +\d+% of the time", watched)
        finished = weights(node, "daily")

        assert "Its steps are 4, 8" in site.run("job restart job/job.yaml --from-step 9", status=2).stderr
        site.run("job restart job/job.yaml --from-step 16")
        assert weights(node, "daily") == finished
        listed = site.hosts("job checkpoints daily")["node1"]["checkpoints"]
        assert [each["step"] for each in listed if each["state"] == "sealed"] == [4, 8, 12, 16, 20, 24]
        assert [each["step"] for each in listed if each["state"] == "set_aside"] == [20, 24]

        site.run("job fetch daily")
        site.run("job fetch daily --step 8")
        assert fingerprint(site.folder / "daily/final/model.safetensors").sha256 in finished
        assert read_manifest(site.folder / "daily/checkpoint-8").step == 8
