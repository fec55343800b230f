"""apt's sources, and fetching their lists."""

import re
import time
from collections.abc import Iterator
from typing import TypedDict

from hostprep.errors import HostprepError
from hostprep.node.system import dpkg, files, store
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths

FOLDER = "/etc/apt/sources.list.d"
MAIN_LIST = "/etc/apt/sources.list"
_UPDATE_TIMEOUT = 900
_OF_A_DRIVER = re.compile(r"nvidia(?!-container|-cuda|-docker|-gds)|cuda-drivers|^libcuda|^libnv|^libxnvctrl")
_SHORT_OPTIONS = {"arch": "architectures"}
_REPEATED_OPTIONS = ("signed-by", "trusted", "architectures", "check-valid-until")
_FALSE = ("no", "false", "without", "off", "disable", "0")


class AptSource(TypedDict):
    file: str
    uri: str  # without a password or a closing slash
    suite: str
    components: list[str]
    options: dict[str, str]  # those that another entry for the same place must repeat
    has_password: bool


def sources(machine: Machine) -> list[AptSource]:
    found = []
    for path in [MAIN_LIST, *machine.glob(f"{FOLDER}/*.list"), *machine.glob(f"{FOLDER}/*.sources")]:
        parse = _stanzas if path.endswith(".sources") else _lines
        for fields in parse(machine.text(path) or ""):
            if "deb" in fields.get("types", "").split() and fields.get("enabled", "").lower() not in _FALSE:
                found += [
                    AptSource(
                        file=path,
                        uri=_public(uri).rstrip("/"),
                        suite=suite,
                        components=fields.get("components", "").split(),
                        options={name: fields[name] for name in _REPEATED_OPTIONS if name in fields},
                        has_password=_public(uri) != uri,
                    )
                    for uri in fields.get("uris", "").split()
                    for suite in fields.get("suites", "").split()
                ]
    return found


def _public(uri: str) -> str:
    return re.sub(r"//[^/]*@", "//", uri)


def _lines(text: str) -> Iterator[dict[str, str]]:
    for entry in re.finditer(r"^[ \t]*deb[ \t]+(?:\[(.*?)\])?[ \t]*(\S+)[ \t]+(\S+)([^#\n]*)", text, re.M):
        options = (option.partition("=") for option in (entry[1] or "").split())
        fields = {_SHORT_OPTIONS.get(name, name): value.replace(",", " ") for name, _, value in options}
        yield fields | {"types": "deb", "uris": entry[2], "suites": entry[3], "components": entry[4]}


def _stanzas(text: str) -> Iterator[dict[str, str]]:
    for stanza in re.split(r"\n[ \t]*\n", re.sub(r"^#.*\n?", "", text, flags=re.M)):
        fields = re.findall(r"^([\w-]+):(.*(?:\n[ \t].*)*)", stanza, re.M)
        yield {name.lower(): " ".join(value.split()) for name, value in fields}


def is_distributions(source: AptSource) -> bool:
    """Vendors also name suites after the release, but sign with a key of their own."""
    key = source["options"].get("signed-by", "")
    is_its_key = not key or re.search(r"/(ubuntu|debian)-archive-keyring\.\w+$", key) is not None
    return is_its_key and bool(source["components"]) and "launchpad" not in source["uri"]


def is_ours(source: AptSource) -> bool:
    return source["file"].startswith(f"{FOLDER}/hostprep-")


def update(machine: Machine, *options: str) -> list[str]:
    """apt's complaints, each of which names its repository."""
    done = machine.run("apt-get", "update", "--quiet", "--error-on=any", *options, timeout=_UPDATE_TIMEOUT)
    if done.returncode == 0:
        return []
    said = re.findall(r"^(?:E: |W: (?=GPG error|OpenPGP))(?!Some index files)(.*)", done.stderr, re.M)
    return [_public(" ".join(line.split())) for line in said] or [done.stderr.strip()[-500:]]


def wait_for_lock(machine: Machine, seconds: int) -> None:
    deadline = time.monotonic() + seconds
    while holder := dpkg.lock_holder(machine):
        if time.monotonic() > deadline:
            raise HostprepError(f"apt's lock is held by {holder}", dpkg.WAIT_FOR_APT)
        time.sleep(0.5)


def refresh_for(machine: Machine, packages: list[str]) -> None:
    """A repository that is down matters only if one of the packages cannot be had without it."""
    if complaints := update(machine):
        policy = machine.run("apt-cache", "policy", "--", *packages, timeout=120).stdout
        if len(re.findall(r"Candidate: [^(]", policy)) < len(packages):
            raise _unreachable(complaints)


def refresh(machine: Machine, run: str) -> None:
    """Before packages are chosen from the lists, so the distribution's and hostprep's own must be whole."""
    complaints = update(machine)
    others = [s["uri"] for s in sources(machine) if not (is_ours(s) or is_distributions(s))]
    if fatal := [line for line in complaints if "Conflicting" in line or not any(u in line for u in others)]:
        raise _unreachable(fatal)
    store.make_folder(machine, paths.RUNTIME)
    stamp = "".join(f"{line}\n" for line in (run, *complaints))
    files.write(machine, paths.REFRESHED, files.File.ours(stamp.encode()))


def removals(simulation: str) -> list[str]:
    """It says "Purg" where the host's configuration has APT::Get::Purge."""
    return re.findall(r"^(?:Remv|Purg) (\S+)", simulation, re.M)


def require_no_surprises(machine: Machine, arguments: list[str], planned: list[str]) -> None:
    """apt also removes whatever depends on a driver that leaves."""
    done = machine.run("apt-get", "--simulate", "--yes", "--no-install-recommends", *arguments, timeout=300)
    removed = [name.partition(":")[0] for name in removals(done.stdout)]
    if others := [name for name in removed if name not in planned and not _OF_A_DRIVER.search(name)]:
        raise HostprepError(
            f"apt would also remove {', '.join(others)}, so nothing was installed",
            "Remove them yourself if they may go, and apply again.",
        )


def _unreachable(complaints: list[str]) -> HostprepError:
    return HostprepError(
        "apt cannot fetch its package lists: " + "\n".join(complaints[:3]),
        "Check that the host can reach it. On a closed network, set packages.proxy or use a mirror.",
    )
