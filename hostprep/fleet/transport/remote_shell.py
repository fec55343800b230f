"""A program: rsync's remote shell. It logs in as any request does, and has the node run rsync's server."""

import json
import os
import sys
import threading
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from hostprep.fleet.route import Route
from hostprep.fleet.transport.session import Session, SessionError

VARIABLE = "HOSTPREP_PUSH"
FAILURE_MARK = "hostprep-failure "
_CHUNK = 2**20


def _relay(server_arguments: list[str]) -> int:
    """Returns the server's exit status, which is how rsync hears of a file that could not be written."""
    told = json.loads(os.environ.pop(VARIABLE))
    request = told["request"]
    request["arguments"]["argv"] = server_arguments
    with closing(
        Session(Route(**told["route"]), Path(told["scratch"]), request["as_login"], False)
    ) as session:
        session.log_in()
        session.ask(request)
        session.reply()

        def send() -> None:
            os.set_blocking(0, True)
            with suppress(OSError, ValueError), session.stdin:
                while data := os.read(0, _CHUNK):
                    session.stdin.write(data)
                    session.stdin.flush()

        threading.Thread(target=send, daemon=True).start()
        os.set_blocking(1, True)
        while data := session.read():
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        print(session.said, end="", file=sys.stderr)
        return session.status


if __name__ == "__main__":
    try:
        sys.exit(_relay(sys.argv[3:]))  # after the host's name and rsync's own
    except SessionError as error:
        sys.exit(FAILURE_MARK + json.dumps(asdict(error.failure)))
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)
