"""What other users of a node can read, and what a run reports that it has not done."""

import json
import os
from contextlib import suppress

import pytest

from hostprep.protocol import paths
from tests.e2e.operator import Operator, findings
from tests.e2e.test_interruptions import stall_apt, wait_for_stall
from tests.lab import wait_until

pytestmark = pytest.mark.lab

APPLY = "apply --only training"


def readable(node, text):
    search = (
        f"runuser -u nobody -- grep -rls {text} /etc /var/lib/hostprep /var/log /run/hostprep /home /data"
    )
    return node.run(search, check=False).stdout.split()


def expose(node):
    """As earlier releases left it."""
    node.run(f"rm -r {paths.HOME}/applied && sed -i 's/[*][*][*]/hunter2/' {paths.APPLIED}")


def test_training_env_reaches_jobs_and_logins_and_nobody_else(operator, node):
    operator.configure("training: {env: {DATABASE: hunter2}}")
    for command in ("plan --only training", "plan --only training --json", f"{APPLY} --json"):
        said = operator.run(command).said
        assert ("DATABASE" in said, "hunter2" in said) == (True, False)
    assert readable(node, "hunter2") == []
    assert node.run("su - trainer -c 'printenv DATABASE'").stdout == "hunter2\n"
    under_systemd = (
        f"systemd-run -qP -p User=trainer -p EnvironmentFile={paths.JOB_VARIABLES} printenv DATABASE"
    )
    assert node.run(under_systemd).stdout == "hunter2\n"

    expose(node)
    node.run(f"chmod 644 {paths.JOB_VARIABLES}")
    assert len(readable(node, "hunter2")) == 2
    operator.run(APPLY)
    assert readable(node, "hunter2") == []

    expose(node)
    assert operator.hosts(APPLY)["node1"]["status"] == "unchanged"
    assert readable(node, "hunter2") == []


def test_a_rollback_takes_its_configuration_out_of_applied_json(operator, node):
    for limit in (2048, 4096):
        operator.configure(f"training: {{open_files: {limit}}}")
        operator.run(APPLY)
    operator.run("rollback")
    assert json.loads(node.host.file(paths.APPLIED).content)["config"] == {"training": {"open_files": 2048}}


def test_an_apply_that_is_refused_the_lock_does_not_claim_anothers_changes(lab, operator, node, tmp_path):
    colleague = Operator(lab, tmp_path / "colleague")
    colleague.configure("")
    colleague.manage(node)
    keyboard, terminal = os.openpty()
    argv = [colleague.program, *APPLY.split(), "--json", "-i", "hosts.ini"]
    late = lab.popen(argv, cwd=colleague.folder, env=colleague.env, stdin=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"[y/N]" not in shown:
        shown += os.read(keyboard, 4096)

    operator.run(APPLY)
    operator.configure("packages: {install: [tree]}")
    release = stall_apt(node)
    holder = operator.start("apply --only packages")
    wait_for_stall(node)
    os.write(keyboard, b"y\n")
    with suppress(OSError), open(keyboard, "rb", buffering=0) as screen:
        screen.read()
    (refused,) = json.loads(late.communicate()[0])["hosts"]
    release()
    holder.communicate()

    assert refused["error"]["message"].startswith("the lock is held by")
    assert refused["changes"] == []


@pytest.mark.full
def test_doctor_on_the_node_knows_training_env_only_as_root(lab, operator, wheelhouse):
    node = lab.container("node1", preinstalled=True, binds={wheelhouse: "/opt/wheels"})
    operator.manage(node)
    node.run("python3 -m venv /opt/hp && /opt/hp/bin/pip install --no-index -f /opt/wheels hostprep")
    operator.configure("training: {env: {DATABASE: hunter2}}")
    operator.run(APPLY)

    for user, status in {"root": "pass", "trainer": "unknown", "admin": "unknown"}.items():
        said = node.run(f"su - {user} -c '/opt/hp/bin/hostprep doctor --json'").stdout
        found = findings(json.loads(said)["hosts"][0])
        assert (found["drift.training"]["status"], "hunter2" in said) == (status, False)
        assert found["nccl.devices"]["status"] != "unknown"


def test_a_start_keeps_a_file_private_and_tells_of_the_trial_that_stays_behind(operator, node):
    operator.write("j/job.yaml", "name: j\npython: /usr/bin/python3\ncommand: [test, -r, key]\n")
    operator.write("j/key", "hunter2").chmod(0o600)
    operator.write("j/out/checkpoint-5/weights", "")
    assert operator.run("job start j/job.yaml").said.count("is not copied: out/checkpoint-5") == 1
    wait_until(lambda: node.host.file("/data/jobs/j/key").exists, 60, "the job's files")
    assert not node.host.file("/data/jobs/j/out").exists
    assert readable(node, "hunter2") == []
