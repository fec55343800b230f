"""An apt repository. It is tried before it is installed, so one that does not work never breaks apt."""

import base64
import os
import re
import tempfile
from pathlib import Path

from hostprep.errors import HostprepError
from hostprep.node.system import apt, files, store
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import NamedByPath
from hostprep.protocol.changes import State

KEYRINGS = "/etc/apt/keyrings"
_KEY_FIELDS = re.compile(r"^Signed-By: (\S+)\nX-Key-From: (.*)$", re.MULTILINE)
_ARMOURED = re.compile(rb"-----BEGIN PGP PUBLIC KEY BLOCK-----.*?\n\r?\n([^=-]+=*)", re.DOTALL)


class RepositoryKind(NamedByPath):
    """Named by its file. State: that file's text, which also says where its key comes from."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, name)
        key = file and _KEY_FIELDS.search(file.text)
        if file and key and not machine.exists(key[1]):
            return f"# Its key is missing.\n{file.text}"
        return file and file.text

    def write(self, machine: Machine, name: str, state: State) -> None:
        old_key, key = (_KEY_FIELDS.search(text or "") for text in (self.read(machine, name), state))
        if state is None:
            files.remove(machine, name)
        else:
            try:
                if key and not machine.exists(key[1]):
                    store.make_folder(machine, KEYRINGS)
                    files.write(machine, key[1], files.File.ours(_fetch_key(machine, key[2].split())))
                _try_out(machine, name, state)
            except HostprepError as error:
                _remove_key(machine, key, unless=old_key)
                raise _refusal(name, error) from None
            files.write(machine, name, files.File.ours(files.encode(state)))
        _remove_key(machine, old_key, unless=key)


def _remove_key(machine: Machine, key: re.Match[str] | None, unless: re.Match[str] | None) -> None:
    if key and key[1].startswith(f"{KEYRINGS}/hostprep-") and not (unless and unless[1] == key[1]):
        files.remove(machine, key[1])


def _refusal(path: str, error: HostprepError) -> HostprepError:
    name = Path(path).stem.removeprefix("hostprep-")
    return HostprepError(
        f"the repository {name} cannot be used, so it was not added: {error.message}",
        error.remedy
        or f"On a closed network, set packages.proxy, or catalog.repositories.{name}.url to a mirror.",
    )


def _fetch_key(machine: Machine, urls: list[str]) -> bytes:
    """Through apt's own downloader, which knows the proxy and the passwords that apt does."""
    problems = []
    for url in urls:
        with tempfile.TemporaryDirectory() as folder:
            fetched = Path(folder, "key")
            helper = ("/usr/lib/apt/apt-helper", "-o", "APT::Sandbox::User=root", "download-file")
            done = machine.run(*helper, url, str(fetched), timeout=300)
            if done.returncode == 0 and (key := _key_in(machine, fetched)):
                return key
        said = re.search(r"E: (Failed to fetch .*)", done.stderr)
        problems.append(" ".join(said[1].split()) if said else f"{url} is not an OpenPGP key")
    raise HostprepError(problems[0] if problems else "no key is named")


def _key_in(machine: Machine, fetched: Path) -> bytes | None:
    data = fetched.read_bytes()
    if data.startswith(b"!<arch>"):
        unpacked = fetched.with_name("unpacked")
        machine.output("dpkg-deb", "--extract", str(fetched), str(unpacked))
        data = b"".join(key.read_bytes() for key in sorted(unpacked.rglob("*.gpg")) if not key.is_symlink())
    data = b"".join(base64.b64decode(block + b"==") for block in _ARMOURED.findall(data)) or data
    # The tag of a public key packet, in the old and new formats.
    return data if data[:1] in (b"\x98", b"\x99", b"\x9a", b"\xc6") else None


def _try_out(machine: Machine, path: str, text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, os.path.basename(path)).write_text(text, encoding="utf-8")
        parts = ("-o", f"Dir::Etc::SourceParts={folder}")
        alone = ("-o", "Dir::Etc::SourceList=/dev/null", "--no-list-cleanup")
        if complaints := apt.update(machine, *parts, *alone):
            raise HostprepError(complaints[0])
        for name in set(machine.names(apt.FOLDER)) - {os.path.basename(path)}:
            Path(folder, name).symlink_to(machine.path(f"{apt.FOLDER}/{name}"))
        together = machine.run("apt-get", "indextargets", "--no-release-info", *parts)
        if together.returncode != 0:
            raise HostprepError(together.stderr.strip(), f"Remove the other entry for it from {apt.FOLDER}.")
