"""Ansible's answer for an inventory of plain files, kept for as long as all that it comes from is the same.

Starting Ansible takes longer than asking a node. Whatever could change by itself or be a secret is resolved
anew each time, and never stored: vaults, templates, variables of the environment, programs and passwords.
"""

import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostprep.assets import PLAYBOOKS
from hostprep.config.user_folders import user_folder
from hostprep.fleet.connection import Connection
from hostprep.fleet.redaction import redacted

_PLAIN_OPTIONS = ("--user", "--private-key", "--ssh-common-args", "--timeout", "--forks")
# `$` is in every vault's header, too.
_NOT_PLAIN = re.compile(rb"(?i)\$|\{[{%#]|!vault|\bplugin\b|pass(?:word|wd|phrase)?\b|password_|_plugins\b")
_COMMENT = re.compile(rb"(?m)^[ \t]*[#;].*")
_MOST_KEPT = 50


class InventoryCache:
    def __init__(self, connection: Connection, pattern: str) -> None:
        self._connection, self._pattern = connection, pattern
        self._folder = user_folder("XDG_CACHE_HOME", ".cache") / "inventories"
        self._key = self._digest()

    def load(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            return json.loads((self._folder / self._key).read_bytes()) if self._key else None
        return None

    def store(self, answer: dict[str, Any]) -> None:
        routes = [answer["routes"].get(host) for host in answer["hosts"]]
        is_plain = all(it and not (it.get("ssh_password") or it.get("sudo_password")) for it in routes)
        is_plain = is_plain and redacted(answer) == answer
        # A file may have been saved while Ansible read it.
        if not (self._key and is_plain and self._key == self._digest()) or answer["has_own_plugins"]:
            return
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._folder / f"{self._key}.{os.getpid()}"
            draft.touch(0o600)
            draft.write_text(json.dumps(answer))
            draft.replace(self._folder / self._key)
            for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-_MOST_KEPT]:
                old.unlink()

    def _digest(self) -> str | None:
        connection, digest = self._connection, hashlib.sha256()
        if connection.typed_passwords or not all(it.startswith(_PLAIN_OPTIONS) for it in connection.options):
            return None
        variables = sorted(item for item in os.environ.items() if item[0].startswith("ANSIBLE_"))
        asked = [connection.inventories, connection.limit, connection.options, self._pattern, variables]
        texts = [json.dumps([*asked, os.getcwd(), os.path.expanduser("~"), os.getuid()]).encode()]
        # A limit may be read from a file.
        if "@" in (connection.limit or "") + self._pattern:
            return None
        try:
            for path in self._files():
                content = path.read_bytes()
                if os.access(path, os.X_OK) and content.startswith((b"#!", b"\x7fELF", b"\xcf\xfa")):
                    return None
                texts += [os.fsencode(path), content]
            digest.update(repr([(str(at), at.stat().st_ctime_ns) for at in _programs()]).encode())
        except OSError:
            return None
        for text in texts:
            if _NOT_PLAIN.search(_COMMENT.sub(b"", text.replace(b"\0", b""))):
                return None
            digest.update(b"%d\n%s" % (len(text), text))
        return digest.hexdigest()

    def _files(self) -> Iterator[Path]:
        named = os.path.expanduser(os.environ.get("ANSIBLE_CONFIG", os.devnull))
        paths = [named, f"{named}/ansible.cfg", "ansible.cfg", "~/.ansible.cfg", "/etc/ansible/ansible.cfg"]
        yield from filter(Path.is_file, (Path(os.path.expanduser(path)) for path in paths))
        for source in map(Path, self._connection.inventories):
            beside = [source.parent / "group_vars", source.parent / "host_vars"]
            for path in (source, *beside):
                yield from [path] if os.path.isfile(path) else []
                for folder, inner, names in os.walk(path, followlinks=True):
                    inner.sort()
                    yield from (Path(folder, name) for name in sorted(names))


def _programs() -> list[Path]:
    """Another release of Ansible or of hostprep may answer differently."""
    ansible = importlib.util.find_spec("ansible")
    assert ansible is not None
    assert ansible.origin is not None
    own = [
        PLAYBOOKS / "inventory.yml",
        PLAYBOOKS / "vars/plan.yml",
        *sorted(PLAYBOOKS.glob("*_plugins/*.py")),
    ]
    return [Path(ansible.origin), *own]
