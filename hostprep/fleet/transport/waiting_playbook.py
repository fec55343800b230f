"""A script: ansible-playbook that does its imports first, and then reads from stdin what it is to run."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _imported() -> Callable[[], None] | None:
    gc.disable()  # nothing that is imported becomes garbage, and workers are forked from all of it
    try:
        with suppress(Exception, SystemExit):
            from ansible.cli.playbook import main

            return main  # type: ignore[no-any-return]
        return None
    finally:
        gc.freeze()
        gc.enable()


def _read_files_as_editors_save_them() -> None:
    """Ansible refuses UTF-16, and takes a byte-order mark for part of the first name. It offers no hook."""
    from ansible.parsing.dataloader import DataLoader

    def as_utf8(loader: Any, file_name: str) -> tuple[bytes, bool]:
        data, is_plain = as_saved(loader, file_name)
        with suppress(UnicodeError):
            if (converted := data.decode(json.detect_encoding(data)).encode()) != data:
                return converted, is_plain
        return data, is_plain

    as_saved: Any = getattr(DataLoader, "_get_file_contents", None)
    if as_saved:
        DataLoader._get_file_contents = as_utf8


def _serve() -> None:
    # Until it has work, Ctrl-C is not meant for it. It ends when its stdin does.
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    main = _imported()
    if not (line := sys.stdin.buffer.readline()):
        return
    command = json.loads(line)
    signal.signal(signal.SIGINT, usual)
    sys.stdout.flush()
    with open(command["log"], "ab") as log, open(os.devnull) as nothing:
        for stream, descriptor in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(stream.fileno(), descriptor)
    os.environ.update(command["variables"])
    sys.argv = command["argv"]
    if main is None:  # once more, now that its complaint reaches the log
        os.execv(sys.executable, [sys.executable, "-P", "-m", "ansible.cli.playbook", *sys.argv[1:]])
    _read_files_as_editors_save_them()
    main()


if __name__ == "__main__":
    _serve()
