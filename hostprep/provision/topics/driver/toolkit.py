"""The CUDA toolkit and GPUDirect Storage, on request or for a job that compiles."""

import re
from collections.abc import Iterator

from hostprep.config.schema import HostConfig
from hostprep.errors import UnsupportedError
from hostprep.node.probe.apt_sources import installed
from hostprep.node.probe.hardware import driver_signs
from hostprep.node.system.dpkg import numbers
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, CannotError, Item, Note, keys
from hostprep.provision.topics.apt_sources import AptSources, Choice, apt_reads
from hostprep.provision.topics.driver.cards import NvidiaCards, vendor_of
from hostprep.provision.topics.driver.present import Packaged, branch_of, cuda_pin, family_of, loaded_version
from hostprep.provision.topics.driver.target_kernel import TargetKernel

_HOME = "/usr/local/cuda-{}/bin/nvcc"
_OLDEST_MAJOR = 11


def job_reads(config: HostConfig) -> list[str]:
    return [*apt_reads(config), *keys("interpreter", *map(_HOME.format, _releases(config)))]


def for_job(host: Host, torchs: str | None, why: str) -> list[Item]:
    """`torchs` is the CUDA that the job's torch is built for, if known. Toolkits live side by side."""
    settings, present = host.config.driver, _present(host)
    if not settings.enabled or settings.cuda_toolkit is False:
        return []
    has_nvcc = host.snapshot[driver_signs]["nvcc"]
    # Where either release is unknown, there is no reason to doubt the one that is there.
    if has_nvcc and not (torchs and present):
        return []
    if torchs and _major(torchs) in map(_major, present):
        return []
    try:
        return list(_toolkit(host, why, torchs))
    except (CannotError, UnsupportedError) as error:
        if isinstance(error, CannotError) and not has_nvcc:
            raise
        return [Note("warning", "CUDA toolkit", f"{why}, and {error.message}", error.remedy)]


def _major(version: str) -> int:
    return numbers(version)[0]


def _releases(config: HostConfig) -> list[str]:
    majors = range(_OLDEST_MAJOR, max(map(_major, config.catalog.cuda)) + 1)
    return [f"{major}.{minor}" for major in majors for minor in range(10)]


def _present(host: Host) -> list[str]:
    packages = host.snapshot[installed]
    return [
        *(at for at in _releases(host.config) if host.snapshot.state("interpreter", _HOME.format(at))),
        *(name for name in packages if re.fullmatch(r"cuda-toolkit-\d+-\d+", name)),
        *filter(None, [packages.get("nvidia-cuda-toolkit")]),
    ]


def _toolkit(host: Host, why: str | None = None, torchs: str | None = None) -> Iterator[Item]:
    settings = host.config.driver
    if why is None and settings.cuda_toolkit not in ("auto", False):
        is_there = settings.cuda_toolkit is True and host.snapshot[driver_signs]["nvcc"]
        why = None if is_there else "driver.cuda_toolkit asks for it"
    apt = AptSources(host)
    if not (why or settings.gds or apt.has_added("cuda")) or vendor_of(host) != "nvidia":
        return
    cards, present = NvidiaCards.of(host), Packaged.among(host.snapshot[installed])
    apt.use("cuda", cuda_pin(family_of(host, cards)))
    packages = []
    if why or settings.gds:
        driver = present.version if present else loaded_version(host)
        if driver is None or (present and settings.branch not in ("auto", present.branch)):
            yield Note("deferred", "CUDA toolkit", "its version follows the driver's", keeps=EVERYTHING)
            return
        cuda = _offered(host, apt, _wanted(host, cards, branch_of(driver), torchs)).replace(".", "-")
        packages += apt.installing(_toolkit_packages(apt, cuda), why) if why else []
        if settings.gds and not torchs and (gds := apt.absent("gds", cuda=cuda)):
            if present and present.modules != "open":
                raise CannotError("GPUDirect Storage needs the open modules", "Set driver.modules to open.")
            packages += apt.installing(gds + TargetKernel(host, apt).headers(""), "driver.gds asks for it")
    yield from apt.with_sources(packages)


def _toolkit_packages(apt: AptSources, cuda: str) -> list[Choice]:
    """NVIDIA's repository for a new Debian may lack the older toolkit that Debian's driver runs."""
    if apt.is_current and not all(map(apt.find, apt.entries("cuda", cuda=cuda))):
        entries = apt.entries(f"{apt.blanks['distribution']}-cuda")
        if found := [apt.find(entry, lambda at: numbers(at)[0] == numbers(cuda)[0]) for entry in entries]:
            return list(filter(None, found)) or apt.absent("cuda", cuda=cuda)
    return apt.absent("cuda", cuda=cuda)


def _wanted(host: Host, cards: NvidiaCards, branch: int, torchs: str | None) -> str:
    """DeepSpeed insists on the major version of torch's build. Unless known, that is the driver's usual."""
    asked, table = host.config.driver.cuda_toolkit, host.config.catalog.cuda
    runs = [
        version for version, oldest in table.items() if oldest <= branch and _major(version) <= cards.cuda
    ]
    unfit = set(map(_major, table)) - set(map(_major, runs))
    if isinstance(asked, str) and asked != "auto" and _major(torchs or asked) == _major(asked):
        if _major(asked) in unfit:
            raise CannotError(
                f"CUDA {asked} does not suit {cards.names} on driver {branch}", "Correct driver.cuda_toolkit."
            )
        return ".".join(asked.split(".")[:2])
    if torchs and _major(torchs) in unfit:
        raise CannotError(
            f"the job's torch is for CUDA {torchs}, which does not suit {cards.names} on driver {branch}",
            "Pin another torch, or leave its build open.",
        )
    if not (torchs or runs):
        raise CannotError(
            f"no toolkit in catalog.cuda runs on driver {branch}", "Set driver.branch to a newer one."
        )
    return torchs or max(runs, key=numbers)


def _offered(host: Host, apt: AptSources, wanted: str) -> str:
    """A newer release's repository starts at a later minor version. DeepSpeed 0.16 takes only close ones."""
    major, minor = numbers(wanted)[:2]
    if numbers(str(host.config.driver.cuda_toolkit))[:2] != [major, minor]:
        for other in sorted(range(20), key=lambda other: abs(other - minor)):
            if all(map(apt.find, apt.entries("cuda", cuda=f"{major}-{other}"))):
                return f"{major}.{other}"
    return wanted


PART = Part(
    "driver.toolkit",
    lambda config: config.driver.enabled,
    apt_reads,
    _toolkit,
    stays_when_off=True,
    subject="CUDA toolkit",
)
