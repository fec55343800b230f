"""A real Prometheus on one lab node scrapes another, and doctor compares real nodes."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.e2e.operator import findings, names
from tests.e2e.ubuntu import configure, installed
from tests.lab import images, wait_until
from tests.stand_ins.hardware import MACHINES

pytestmark = pytest.mark.lab

EXAMPLES = Path(__file__).parents[2] / "examples/monitoring"
FETCH = (
    "python3 -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=3).read().decode())'"
)
# A stand-in for training, which reports as the runtime does.
JOB = """name: demo
python: /usr/bin/python3
command: [/usr/bin/python3, report.py]
stop_timeout: 2
"""
REPORT = """import os, pathlib, time
from _hostprep_runtime.protocol.channel import Channel, Heartbeat
report = Heartbeat("training", step=7, max_steps=100, loss=0.5, seconds_per_step=2.0, step_seconds=1.0)
Channel(pathlib.Path(os.environ["HOSTPREP_STATE_DIR"])).send(report)
time.sleep(900)
"""


@pytest.mark.full
def test_prometheus_scrapes_a_node_that_a_stranger_cannot(lab, operator):
    archive = images.repository(
        "bookworm", "prometheus prometheus-node-exporter iftop iotop sysstat", "monitoring"
    )
    node, watcher, stranger = (
        lab.container(name, preinstalled=True, binds={archive: "/srv/more"})
        for name in ("node1", "watcher", "stranger")
    )
    for each in (node, watcher):
        each.run("echo 'deb [trusted=yes] file:/srv/more ./' >> /etc/apt/sources.list; apt-get update")
    operator.manage(node)
    operator.write("job/job.yaml", JOB)
    operator.write("job/report.py", REPORT)
    operator.configure(f"monitoring: {{allow_from: {watcher.address}, tools: true}}\njobs: job/job.yaml")
    operator.run("apply")
    assert operator.hosts("apply")["node1"]["status"] == "unchanged"
    assert node.host.package("iotop").is_installed

    watcher.run("apt-get install -y --no-install-recommends prometheus")
    for file in (EXAMPLES / "alerts.yml", Path(__file__).with_name("alerts_test.yml")):
        watcher.run(f"cat > /etc/prometheus/{file.name}", input=file.read_text())
    settings = (EXAMPLES / "prometheus.yml").read_text().replace("node1", node.address)
    settings = re.sub(r', "node2:\d+"', "", settings) + "global: {scrape_interval: 2s}\n"
    watcher.run("cat > /etc/prometheus/prometheus.yml; systemctl restart prometheus", input=settings)
    watcher.run("promtool test rules /etc/prometheus/alerts_test.yml")
    node.run("systemctl start hostprep-metrics")
    exported = node.run("cat /var/lib/prometheus/node-exporter/hostprep.prom").stdout
    watcher.run("promtool check metrics", input=exported)

    def query(expression):
        done = watcher.run(
            f"{FETCH} http://127.0.0.1:9090/api/v1/query?query={quote(expression)}", check=False
        )
        return done.stdout and json.loads(done.stdout)["data"]["result"]

    assert wait_until(lambda: query("hostprep_job_step"), 120, "a scrape")[0]["value"][1] == "7"
    assert query('hostprep_check{id="disk.space", status="pass"} == 1')
    for panel in json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]:
        if "DCGM" not in panel["title"]:
            expression = panel["targets"][0]["expr"].replace("$instance", ".*")
            wait_until(lambda expression=expression: query(expression), 30, panel["title"])

    scrape = f"{FETCH} http://{node.address}:9100/metrics"
    assert stranger.run(scrape, check=False).returncode
    operator.configure("monitoring: true")
    operator.run("apply")
    assert "127.0.0.1:9100" in node.run("ss -ltn").stdout
    operator.configure("monitoring: false")
    operator.run("apply")
    node.reboot()
    assert ":9100" not in node.run("ss -ltn").stdout
    assert "hostprep" not in node.run("systemctl list-timers").stdout


@pytest.mark.full
def test_dcgm_comes_after_the_driver_and_leaves_it_alone(lab, operator, mirror):
    node = mirror.container(lab, "node1", MACHINES["2xH100"])
    operator.manage(node)
    configure(operator)
    operator.run("apply --only driver --reboot")
    driver = installed(node, "*nvidia*")
    # node_exporter is not in the stand-in archive, so this node has one of its own.
    node.run("systemd-run python3 -m http.server 9100")
    configure(operator, monitoring={"dcgm": True})

    changed = names(operator.hosts("apply --only monitoring")["node1"]["changes"])

    assert {"datacenter-gpu-manager-4-cuda13", "datacenter-gpu-manager-exporter"} <= changed
    assert "prometheus-node-exporter" not in changed
    assert installed(node, "*nvidia*") == driver
    assert "DCGM_EXPORTER_LISTEN=127.0.0.1:9400" in node.run("systemctl show nvidia-dcgm-exporter").stdout
    assert node.host.service("nvidia-dcgm-exporter").is_running
    assert operator.hosts("apply --only monitoring,driver")["node1"]["status"] == "unchanged"


def test_doctor_names_the_node_with_another_mtu_and_the_peer_that_is_cut_off(lab, operator):
    nodes = [lab.container(f"node{number}", preinstalled=True) for number in (1, 2, 3)]
    operator.manage(*nodes)
    nodes[2].run(f"ip link set $(ip -o addr show to {nodes[2].address} | cut -d' ' -f2) mtu 1400")
    nodes[1].run(f"iptables -I INPUT -s {nodes[0].address} -p tcp --syn -j DROP")
    nodes[0].run("echo 'Acquire::http::Proxy \"http://me:hush@proxy\";' > /etc/nccl.conf")

    hosts = operator.hosts("doctor --save saved", status=1)

    found = {
        name: {check: each["summary"] for check, each in findings(host).items() if each["status"] == "fail"}
        for name, host in hosts.items()
    }
    assert found == {
        "node1": {"fleet.peers": "it cannot reach node2"},
        "node2": {},
        "node3": {"fleet.mtu": "the odd one out in its MTU"},
    }
    assert {findings(host)["fleet.clock"]["status"] for host in hosts.values()} == {"pass"}
    assert "://***@proxy" in (operator.folder / "saved/node1.json").read_text()
