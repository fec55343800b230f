"""The CUDA toolkit and GPUDirect Storage, on request or for a job that compiles."""

from collections.abc import Iterator

from hostprep.errors import UnsupportedError
from hostprep.node.probe.apt_sources import installed
from hostprep.node.probe.hardware import driver_signs
from hostprep.node.system.dpkg import numbers
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, CannotError, Item, Note
from hostprep.provision.topics.apt_sources import AptSources, Choice, apt_reads
from hostprep.provision.topics.driver.cards import NvidiaCards, vendor_of
from hostprep.provision.topics.driver.present import Packaged, branch_of, cuda_pin, family_of, loaded_version
from hostprep.provision.topics.driver.target_kernel import TargetKernel


def for_deepspeed(host: Host) -> list[Item]:
    settings = host.config.driver
    if not settings.enabled or settings.cuda_toolkit is False or host.snapshot[driver_signs]["nvcc"]:
        return []
    try:
        return list(_toolkit(host, "DeepSpeed compiles its operators with it"))
    except UnsupportedError as error:
        return [Note("warning", "CUDA toolkit", f"DeepSpeed needs one, and {error.message}")]


def _toolkit(host: Host, why: str | None = None) -> Iterator[Item]:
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
        cuda = _version(host, apt, cards, branch_of(driver)).replace(".", "-")
        packages += apt.installing(_toolkit_packages(apt, cuda), why) if why else []
        if settings.gds and (gds := apt.absent("gds", cuda=cuda)):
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


def _version(host: Host, apt: AptSources, cards: NvidiaCards, branch: int) -> str:
    """The major version of torch's usual build for this driver, which is what DeepSpeed insists on."""
    asked, table = host.config.driver.cuda_toolkit, host.config.catalog.cuda
    runs = [
        version for version, oldest in table.items() if oldest <= branch and numbers(version)[0] <= cards.cuda
    ]
    if isinstance(asked, str) and asked != "auto":
        majors = {numbers(version)[0] for version in table}
        if numbers(asked)[0] in majors - {numbers(version)[0] for version in runs}:
            raise CannotError(
                f"CUDA {asked} does not suit {cards.names} on driver {branch}", "Correct driver.cuda_toolkit."
            )
        return ".".join(asked.split(".")[:2])
    if not runs:
        raise CannotError(
            f"no toolkit in catalog.cuda runs on driver {branch}", "Set driver.branch to a newer one."
        )
    usual = max(runs, key=numbers)
    major = numbers(usual)[0]
    # A newer release's repository starts at a later minor version.
    for version in (usual, *(f"{major}.{minor}" for minor in range(20))):
        if all(map(apt.find, apt.entries("cuda", cuda=version.replace(".", "-")))):
            return version
    return usual


PART = Part(
    "driver.toolkit",
    lambda config: config.driver.enabled,
    apt_reads,
    _toolkit,
    stays_when_off=True,
    subject="CUDA toolkit",
)
