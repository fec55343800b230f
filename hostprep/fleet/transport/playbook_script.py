"""A script: ansible-playbook, which its first argument names, made to read files as editors save them."""

import gc
import json
import sys
from contextlib import suppress
from typing import Any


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


def _run() -> None:
    del sys.argv[0]
    gc.disable()  # nothing that is imported becomes garbage, and workers are forked from all of it
    from ansible.cli.playbook import main

    gc.freeze()
    gc.enable()
    _read_files_as_editors_save_them()
    main()


if __name__ == "__main__":
    _run()
