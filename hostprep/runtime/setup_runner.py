"""A script that runs a job's `setup` commands, each only once, and then becomes the job's launch command.

Its arguments are the file that describes the set-up, and that command, if any. The commands get a Python
environment of their own, laid over the job's, and each begins in the folder and with the variables that the
one before ended with. It needs only the standard library.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

VERSION = 1

# Those of the job's own environment would not see what the commands install.
_PROGRAMS = {
    "pip": "pip",
    "pip3": "pip",
    "accelerate": "accelerate.commands.accelerate_cli",
    "torchrun": "torch.distributed.run",
    "deepspeed": "deepspeed.launcher.runner",
}
_RUNTIME_PACKAGE = "_hostprep_runtime"
# A shorter one may be part of another value by chance.
_SHORTEST_SECRET = 6
_SHELLS_OWN = ("_", "SHLVL", "OLDPWD", "PWD", "LC_CTYPE")
_TELL_STATE = "import json, os, sys; json.dump([os.getcwd(), dict(os.environ)], open(sys.argv[1], 'w'))"


class Setup:
    def __init__(self, folder: Path, secrets: list[str]) -> None:
        self._path = folder / "setup-done.json"
        self._secrets = {name: os.environ[name] for name in secrets if os.environ.get(name)}
        self._overlay = folder / "setup-env"
        self._seen: Counter[str] = Counter()
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        if stored.get("version", VERSION) > VERSION:
            sys.exit(f"hostprep: {self._path} was written by a later hostprep; upgrade it")
        self._done: dict[str, Any] = stored.get("done", {})
        self._base = " ".join([os.environ.get("HOSTPREP_IMAGE", ""), sys.prefix, sys.version])
        if stored.get("base") != self._base or not self._overlay.is_dir():
            self._done = {key: done for key, done in self._done.items() if not done["installs"]}
            _lay_overlay(self._overlay)
            self._save()
        os.environ["PATH"] = f"{self._overlay / 'bin'}:{os.environ.get('PATH', os.defpath)}"
        os.environ["VIRTUAL_ENV"] = str(self._overlay)

    def bring_about(self, command: str) -> None:
        key = self._key(command)
        if key not in self._done:
            self._done[key] = self._run(command)
            self._save()
        done = self._done[key]
        if not os.path.isdir(done["folder"]):
            sys.exit(f"hostprep: {done['folder']} is gone; remove {self._path} to run the set-up again")
        os.chdir(done["folder"])
        for name, value in done["variables"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = re.sub("\0(\\w+)\0", lambda found: os.environ.get(found[1], ""), value)

    def _key(self, command: str) -> str:
        """A command counts as another when its folder, or a variable that it names, has changed."""
        named = sorted(set(re.findall(r"\$\{?(\w+)", command)) - set(self._secrets))
        what = json.dumps([command, os.getcwd(), [self._masked(os.environ.get(name, "")) for name in named]])
        self._seen[what] += 1
        return hashlib.sha256(f"{self._seen[what]} {what}".encode()).hexdigest()

    def _run(self, command: str) -> dict[str, Any]:
        print(f"hostprep: setting up: {command}", flush=True)
        packages = self._packages()
        with tempfile.NamedTemporaryFile() as state:
            tell = shlex.join([sys.executable, "-I", "-c", _TELL_STATE, state.name])
            script = f"trap {shlex.quote(tell)} EXIT; set -a; {command}"
            if status := subprocess.call([shutil.which("bash") or "sh", "-c", script]):
                sys.exit(f"hostprep: the set-up command `{command}` ended with status {status}")
            # A command that sets a trap of its own, or replaces the shell, tells nothing.
            folder, after = json.loads(state.read() or "null") or (os.getcwd(), dict(os.environ))
        changed = {name for name in {*after, *os.environ} if after.get(name) != os.environ.get(name)}
        return {
            "folder": folder,
            "variables": {
                name: self._masked(after[name]) if name in after else None
                for name in changed.difference(_SHELLS_OWN)
            },
            "installs": self._packages() != packages,
        }

    def _masked(self, value: str) -> str:
        for name, secret in self._secrets.items():
            value = value.replace(secret, f"\0{name}\0")
        return value

    def _packages(self) -> set[Path]:
        return set(self._overlay.glob("lib/*/site-packages/*.*"))

    def _save(self) -> None:
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
            json.dump({"version": VERSION, "base": self._base, "done": self._done}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self._path)


def _lay_overlay(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    layers = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages / "zz-hostprep.pth").write_text("".join(layers), encoding="utf-8")
    for name, module in _PROGRAMS.items():
        program = folder / "bin" / name
        python = shlex.quote(str(folder / "bin/python"))
        program.write_text(f'#!/bin/sh\nexec {python} -m {module} "$@"\n', encoding="utf-8")
        program.chmod(0o755)


def _expanded(word: str, names: list[str]) -> str:
    """A word that goes through torchrun has each $ twice, and so must the value."""

    def value(found: re.Match[str]) -> str:
        return os.environ.get(found[2], "").replace("$", found[1]) if found[2] in names else found[0]

    return re.sub(r"(\$\$?)\{(\w+)\}", value, word)


def _refuse_to_expand_secrets(names: list[str], secrets: dict[str, str]) -> None:
    """The job file does not show what a sourced script has put into a variable."""
    for name in names:
        for secret, value in secrets.items():
            if len(value) >= _SHORTEST_SECRET and value in os.environ.get(name, ""):
                sys.exit(
                    f"hostprep: {name} holds the secret {secret}, so `expand` may not put it into the job's "
                    "arguments; have the program read the variable"
                )


@contextmanager
def _runtime_set_aside() -> Iterator[None]:
    """So that it leads PYTHONPATH afterwards, whatever the commands have made of that."""
    first, _, rest = os.environ.get("PYTHONPATH", "").partition(os.pathsep)
    if has_runtime := os.path.isdir(os.path.join(first, _RUNTIME_PACKAGE)):
        os.environ["PYTHONPATH"] = rest
    yield
    if has_runtime:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))


def main(description: Path, command: list[str]) -> None:
    told = json.loads(description.read_bytes())
    secrets = {name: os.environ.get(name, "") for name in told["secrets"]}
    if told["commands"]:
        with _runtime_set_aside():
            setup = Setup(description.parent, told["secrets"])
            for each in told["commands"]:
                setup.bring_about(each)
    _refuse_to_expand_secrets(told["expand"], secrets)
    if command:
        os.environ["PWD"] = os.getcwd()
        try:
            os.execvp(command[0], [_expanded(word, told["expand"]) for word in command])
        except OSError as error:
            sys.exit(f"hostprep: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
