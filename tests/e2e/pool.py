"""A job with spares on lab nodes, followed without hostprep."""

import itertools
import json
import sys
from contextlib import contextmanager

from tests.e2e.jobs import state_of, write_job
from tests.lab import wait_until

SHARED = "storage: {shared: {mount: /shared, source: 'filer:/export'}}\n"
# All containers read one clock.
BEATS = (
    'while :; do echo "$(date +%s.%N) $(hostname) $HOSTPREP_NODE_RANK $$ $MASTER_ADDR" >> /shared/beats; '
    "sleep 0.2; done"
)
_RECEIVER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open(sys.argv[2], "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((sys.argv[1], 8099), Handler).serve_forever()
"""


def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    folder.chmod(0o777)
    return folder


class Cluster:
    """Its job's ranks note in a shared file that they are alive."""

    def __init__(self, lab, operator, folder, count, **options):
        self.operator, self._beats = operator, folder / "beats"
        names = [f"node{number}" for number in range(1, count + 1)]
        shares = {folder: "/shared"}
        self.nodes = [lab.container(name, preinstalled=True, shares=shares, **options) for name in names]
        self._beats.touch()
        self._beats.chmod(0o666)
        operator.manage(*self.nodes)

    def start(self, more, **options):
        write_job(self.operator, "pair", more, BEATS)
        return self.operator.run("job start pair/job.yaml", **options)

    def beats(self):
        lines = (line.split() for line in self._beats.read_text().splitlines())
        return [(float(time), host, int(rank), pid, address) for time, host, rank, pid, address in lines]

    def last_pid(self, node):
        return next(beat[3] for beat in reversed(self.beats()) if beat[1] == node.name)

    def wait_for_ranks_on(self, *nodes):
        """Until those, in that order, have beaten from now on."""
        before, wanted = len(self.beats()), {(node.name, rank) for rank, node in enumerate(nodes)}
        wait_until(lambda: {beat[1:3] for beat in self.beats()[before:]} >= wanted, 180, f"ranks on {nodes}")

    def overlaps(self):
        """Pairs of processes that had one rank at one time."""
        spans = {}
        for time, *process in self.beats():
            spans.setdefault(tuple(process[:3]), [time, time])[1] = time
        return [
            (first, second)
            for first, second in itertools.combinations(spans, 2)
            if first[1] == second[1]
            and spans[first][0] < spans[second][1]
            and spans[second][0] < spans[first][1]
        ]


def wait_for_spare(node, problem=""):
    def is_so():
        state = state_of(node, "pair")
        return state["cause"] == "spare" and (problem in state["reason"] if problem else not state["reason"])

    wait_until(is_so, 120, f"{node.name} as a spare")


def split(side, other_side):
    """Silence both ways, while the controller still reaches all."""
    for node, other in (*itertools.product(side, other_side), *itertools.product(other_side, side)):
        node.run(f"iptables -I INPUT -s {other.address} -j DROP")


def heal(nodes):
    for node in nodes:
        node.run("iptables -F INPUT")


@contextmanager
def webhook(lab, folder):
    """On the controller. Yields its address, and a function that gives the messages so far."""
    path = folder / "messages"
    path.touch()
    with lab.popen([sys.executable, "-c", _RECEIVER, lab.controller_address, path]) as server:
        try:
            yield (
                f"http://{lab.controller_address}:8099/",
                lambda: [json.loads(line) for line in path.read_text().splitlines()],
            )
        finally:
            server.terminate()
