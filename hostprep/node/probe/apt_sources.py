"""What is installed, and what apt has on offer."""

import fnmatch
import re
from typing import TypedDict

from hostprep.errors import UnsupportedError
from hostprep.node.probe.hardware import pci_gpus
from hostprep.node.probe.kernels import kernels
from hostprep.node.system import apt, dpkg
from hostprep.node.system.machine import Machine
from hostprep.protocol import paths
from hostprep.protocol.snapshot import ProbeRequest, section

_TIMEOUT = 120
_KERNEL_OR_GPU = re.compile("^linux-|nvidia|cuda|libnv|xnv")


@section
def installed(machine: Machine, request: ProbeRequest) -> dict[str, str]:
    """Each package's version."""
    return dpkg.database(machine).versions


@section
def unsettled(machine: Machine, request: ProbeRequest) -> dict[str, str]:
    """Unpacked, and not configured."""
    return dpkg.database(machine).unsettled


class Sources(TypedDict):
    entries: list[apt.AptSource]
    refreshed_by: str | None  # a run
    complaints: list[str]  # of that refresh, about other people's repositories


@section
def sources(machine: Machine, request: ProbeRequest) -> Sources:
    stamp = machine.lines(paths.REFRESHED)
    return Sources(entries=apt.sources(machine), refreshed_by=next(iter(stamp), None), complaints=stamp[1:])


class Offer(TypedDict):
    versions: list[str]  # apt's own choice, then the others from the newest down
    redirect: bool  # a retired driver branch, which only installs a newer one


@section
def offers(machine: Machine, request: ProbeRequest) -> dict[str, Offer]:
    """Of the requested patterns, and of the kernel and GPU packages that are installed."""
    if not request.names("offer") or not pci_gpus.read(machine, request):
        raise UnsupportedError("nothing is chosen from apt's lists without a GPU")
    flavour = kernels.read(machine, request)["flavour"] or ""
    patterns = [pattern.replace("{flavour}", f"{flavour}*") for pattern in request.names("offer")]
    wanted = re.compile("|".join(map(fnmatch.translate, patterns)))
    known = machine.output("apt-cache", "pkgnames", timeout=_TIMEOUT).split()
    # Ubuntu keeps thousands of packages for single kernel builds, which are never asked for by name.
    names = {name for name in known if wanted.match(name) and not re.search(r"\d\.\d+\.\d+-\d", name)}
    names |= set(filter(_KERNEL_OR_GPU.search, dpkg.database(machine).versions))
    return _offers(machine, sorted(names)) if names else {}


def _offers(machine: Machine, names: list[str]) -> dict[str, Offer]:
    found = {}
    policy = machine.output("apt-cache", "policy", "--", *names, timeout=_TIMEOUT)
    for name, body in re.findall(r"^(\S+):\n((?: .*\n)*)", policy, re.MULTILINE):
        versions = re.findall(r"Candidate: ([^(\s]+)", body)
        # One that a pin forbids has a negative priority, and is left out.
        versions += re.findall(r"^(?: \*\*\*|    ) (\S+) \d+$", body, re.MULTILINE)
        if versions:
            found[name] = Offer(versions=list(dict.fromkeys(versions)), redirect=False)
    if branched := [name for name in found if re.match(r"nvidia-[a-z-]+-\d{3}\b", name)]:
        shown = machine.output("apt-cache", "show", "--no-all-versions", "--", *branched, timeout=_TIMEOUT)
        for name, depends in re.findall(r"^Package: (\S+)\n(?:.+\n)*?Depends: (.*)", shown, re.MULTILINE):
            stem, branch = re.split(r"(\d{3})", name)[:2]
            found[name]["redirect"] = bool(set(re.findall(rf"{stem}(\d{{3}})", depends)) - {branch})
    return found


@section
def upgrades(machine: Machine, request: ProbeRequest) -> dict[str, str | None]:
    """What a full upgrade would install, and with None what it would remove."""
    if not request.names("upgrade"):
        raise UnsupportedError("it was not asked for")
    simulate = ("apt-get", "--simulate", "--no-install-recommends", "dist-upgrade")
    said = machine.output(*simulate, timeout=_TIMEOUT)
    removed = dict.fromkeys(apt.removals(said))
    return removed | dict(re.findall(r"^Inst (\S+) (?:\[\S+\] )?\((\S+)", said, re.MULTILINE))
