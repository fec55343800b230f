"""`exec`, `ssh`, the streams and the tunnels, also for a login without sudo. All share two nodes."""

import json
import re
import shlex
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.e2e.jobs import wait_for_starts, write_job
from tests.e2e.operator import Operator
from tests.e2e.terminal import in_terminal
from tests.lab import Lab, training, wait_until

pytestmark = pytest.mark.lab

COUNTING = "while :; do echo line $(($(wc -l < /var/tmp/count))); echo >> /var/tmp/count; sleep 0.1; done"


@pytest.fixture(scope="module")
def nodes():
    with Lab() as lab:
        yield [lab.container(name, preinstalled=True) for name in ("node1", "node2")]


@pytest.fixture
def operator(nodes, tmp_path):
    operator = Operator(nodes[0].lab, tmp_path)
    operator.manage(*nodes)
    yield operator
    for node in nodes:
        node.run("systemctl disable --now $(cd /etc/systemd/system; ls hostprep-job@*)", check=False)


@contextmanager
def running(operator, command):
    with operator.start(command) as process:
        try:
            yield process
        finally:
            process.kill()


def download(operator, url):
    program = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=20).read().decode())"
    return operator.lab.run([sys.executable, "-c", program, url], env={"no_proxy": "*"})


def test_exec_passes_its_arguments_unchanged_and_folds_what_is_the_same(operator):
    words = ["a b", "", "$HOME", "*", "it's", '"', "{{ x }}", "-i", "--json", "new\nline", "é;|&", "\\"]
    show = "python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))'"
    for host in operator.hosts(f"exec -- {show} {shlex.join(words)}").values():
        assert (host["status"], json.loads(host["stdout"]), host["stderr"], host["error"]) == (
            0,
            words,
            "",
            None,
        )

    assert operator.run("exec -- id -un").stdout == "node[1-2] (2 hosts):\nadmin\n"
    assert "ansible_user outranks -u" in operator.run("exec -u trainer -- true").stderr
    assert (
        operator.run("exec -u admin -- printf '\\033[31mred\\033[0m'").said == "node[1-2] (2 hosts):\nred\n"
    )
    assert operator.run("exec -b -l node2 -- id -un").stdout == "root\n"
    odd = operator.run("exec -- sh -c 'test $(hostname) = node1 || { echo odd; exit 255; }'", status=1)
    assert odd.stdout == "node1:\nnode2: exit status 255\nodd\n"
    assert operator.hosts("exec -- 'no such'", status=1)["node1"]["status"] == 127


def test_exec_runs_on_all_at_once_and_ctrl_c_ends_it_everywhere(operator, nodes):
    def sleepers():
        return [node.run("pgrep -fx 'sleep 4321'", check=False).returncode == 0 for node in nodes]

    cleans_up = 'trap "seq 99999 && touch /var/tmp/cleaned" TERM; sleep 4321'
    with running(operator, f"exec --forks 1 -- sh -c '{cleans_up}'") as process:
        wait_until(lambda: all(sleepers()), 60, "the command on both")
        process.send_signal(signal.SIGINT)
        assert "did not end" in process.communicate()[0]
        assert process.returncode == 130
    wait_until(lambda: not any(sleepers()), 30, "its end on both")
    wait_until(lambda: all(node.host.file("/var/tmp/cleaned").exists for node in nodes), 30, "its clean-up")


def test_ssh_gives_a_terminal_and_the_commands_status(operator):
    assert operator.run("ssh node2 -- 'hostname; exit 7'", status=7).stdout == "node2\n"
    assert "Did you mean" in operator.run("ssh nod2", status=2).said
    with in_terminal(operator, "ssh node1") as terminal:
        terminal.wait_for(lambda screen: "admin@node1" in screen, "the prompt")
        terminal.tmux("send-keys", "tty; exit 3", "Enter")
        assert "/dev/pts/" in terminal.wait_for(lambda screen: "ended with 3" in screen, "the end")


def test_the_training_user_sees_and_fetches_without_sudo(operator, nodes):
    key = Path(f"{operator.lab.key}.pub").read_text().strip()
    operator.configure(f"training: {{authorized_keys: ['{key}']}}")
    operator.run("apply --only training")
    write_job(operator, "own", "hosts: node1", "echo hello; exec sleep 3000")
    write_job(operator, "foreign", "hosts: node2\nuser: admin")
    for name, node in zip(("own", "foreign"), nodes, strict=True):
        operator.run(f"job start {name}/job.yaml")
        wait_for_starts(node, f"/data/runs/{name}", 1)
    operator.manage(*nodes, ansible_user="trainer")

    for number, env in enumerate((None, {"HOSTPREP_TRANSPORT": "ansible"})):
        assert operator.hosts("job status own", env=env)["node1"]["jobs"][0]["output_dir"] == "/data/runs/own"
        assert "hello" in operator.hosts("job logs own", env=env)["node1"]["lines"]
        operator.run(f"job fetch own out{number}", env=env)
        assert (operator.folder / f"out{number}/starts").read_text() == "0\n"
    assert [host["jobs"][0]["name"] for host in operator.hosts("top").values()] == ["own", "foreign"]
    with running(operator, "job logs own -f") as process:
        assert "hello\n" in iter(process.stdout.readline, "")
    assert "another user's" in operator.run("job logs foreign", status=1).said
    assert "sudo needs a password" in operator.run("job stop own", status=1).said
    operator.configure("training: {user: other}")
    assert "sudo needs a password" in operator.run("job status foreign", status=1).said


def test_a_followed_log_has_each_line_once_across_a_reboot_and_watch_waits_too(operator, nodes):
    nodes[0].run("install -m 666 /dev/null /var/tmp/count")
    write_job(operator, "counts", "hosts: node1", COUNTING)
    operator.run("job start counts/job.yaml")
    with (
        running(operator, "job logs counts -f -n 9999") as log,
        running(operator, "job status counts -w") as watch,
    ):
        lines = []
        while not lines or lines[-1] != "line 30":
            lines.append(log.stdout.readline().strip())
        assert "running" in watch.stdout.readline()
        nodes[0].reboot()
        operator.run("job stop counts")
        assert (watch.wait(60), "stopped" in watch.stdout.read()) == (0, True)
        while "counts stopped" not in lines[-1]:
            lines.append(log.stdout.readline().strip())
        whole = operator.hosts("job logs counts -n 9999")["node1"]["lines"]
        operator.run("job remove counts")
        assert log.wait(60) == 0
        assert lines + log.stdout.read().splitlines() == whole
        assert "trying again" in log.stderr.read()


def test_a_tunnel_is_bound_to_loopback_and_closes_with_the_command(operator, nodes):
    write_job(
        operator,
        "web",
        "hosts: node2",
        "cd $HOSTPREP_OUTPUT_DIR; exec python3 -m http.server -b 127.0.0.1 8123",
    )
    operator.run("job start web/job.yaml")
    # As people have them in ~/.ssh/config. Only one connection can get that port.
    operator.manage(*nodes, ansible_ssh_extra_args="-L 18888:localhost:8888 -o RequestTTY=force")

    def listening():
        return re.findall(r"\S+:8123", operator.lab.run(["ss", "-Htln"]).stdout)

    with running(operator, "job forward web 8123") as first:
        assert first.stdout.readline() == "Port 8123 of node2 is at http://127.0.0.1:8123/\n"
        assert listening() == ["127.0.0.1:8123"]
        wait_until(
            lambda: download(operator, "http://127.0.0.1:8123/starts").stdout == "0\n\n", 30, "the page"
        )
        with running(operator, "job forward web 8123") as second:
            assert download(operator, f"{second.stdout.readline().split()[-1]}starts").stdout == "0\n\n"
        assert "is not free" in operator.run("job forward web 1 --local-port 8123", status=2).said
    wait_until(lambda: not listening(), 30, "the port to close")
    assert "environment has no tensorboard" in operator.run("job tensorboard web", status=1).said


@pytest.mark.full
def test_tensorboard_runs_as_the_jobs_user_and_shows_its_events(lab, tmp_path):
    node = lab.container(
        "node1", preinstalled=True, binds={training.tensorboard("bookworm"): "/opt/packages"}
    )
    node.run("python3 -m venv --without-pip /opt/env")
    node.run("cd /opt/env/lib/python3*/site-packages && echo /opt/packages > packages.pth")
    operator = Operator(lab, tmp_path)
    operator.manage(node)
    script = "from tensorboard.summary import Writer; log = Writer('runs')"
    operator.write("board/train.py", f"{script}; log.add_scalar('loss', 2.5, 1); log.close()")
    operator.write("board/job.yaml", "name: board\npython: /opt/env\ncommand: [python, train.py]")
    operator.run("job start board/job.yaml")

    def servers():
        return node.run("pgrep -u trainer -f 'tensorboard[.]main'", check=False).stdout

    with running(operator, "job tensorboard board") as process:
        assert process.stdout.readline() == "TensorBoard for board on node1 is at http://127.0.0.1:6006/\n"
        url = "http://127.0.0.1:6006/data/plugin/scalars/scalars?tag=loss&run=workdir/runs"
        wait_until(lambda: "1, 2.5]" in download(operator, url).stdout, 60, "the loss")
        assert servers()
        assert set(re.findall(r"(\S+):(?!22\b)\d+ ", node.run("ss -Htln").stdout)) == {"127.0.0.1"}
    wait_until(lambda: not servers(), 30, "TensorBoard's end")
    assert node.run("ls /tmp | grep tensorboard", check=False).stdout == ""
