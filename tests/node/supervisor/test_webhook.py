import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hostprep.protocol.job_spec import EXIT_GAVE_UP

pytestmark = pytest.mark.slow


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def slack():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.messages, server.status = [], 200
        server.env = {"HOOK": f"http://127.0.0.1:{server.server_port}/hush-hush", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_wait_and_the_finish_are_told_once_and_the_job_never_sees_the_address(supervisors, job, slack):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        spec = job(
            "sys.exit('HOOK' in os.environ)",
            webhook="HOOK",
            env={"MASTER_PORT": str(holder.getsockname()[1])},
        )
        run = supervisors.start(spec, env=slack.env)
        run.wait_for_phase("waiting")
    run.wait()
    assert [(each["state"], each["cause"]) for each in slack.messages] == [
        ("waiting", "port-in-use"),
        ("finished", None),
    ]
    assert slack.messages[1]["text"] == "Job demo on a has finished"


def test_a_failure_is_told_as_text_and_without_secrets(supervisors, job, slack):
    spec = job(
        "raise ValueError('<!channel> ' + os.environ['KEY'])", webhook="HOOK", secrets=["KEY"], retries=0
    )
    supervisors.start(spec, env=slack.env | {"KEY": "hf_private"}).wait(EXIT_GAVE_UP)
    (message,) = slack.messages
    assert (message["state"], "ValueError: &lt;!channel&gt; ***" in message["text"]) == ("failed", True)


@pytest.mark.parametrize("address", [None, "http://127.0.0.1:hush-hush/"])
def test_its_failure_harms_nothing_and_gives_nothing_away(supervisors, job, slack, address):
    slack.status = 500
    run = supervisors.start(
        job(webhook="HOOK"), env=slack.env | ({"HOOK": address} if address else {})
    ).wait()
    assert (run.state.phase, "the webhook failed" in run.output) == ("finished", True)
    assert "hush-hush" not in run.output
