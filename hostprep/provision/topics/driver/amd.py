"""AMD's kernel driver and ROCm."""

from collections.abc import Iterator
from functools import partial
from operator import ne

from hostprep.node.probe.hardware import driver_signs
from hostprep.node.probe.system import system
from hostprep.node.system.dpkg import numbers
from hostprep.protocol.changes import REBOOT
from hostprep.provision.host import Host
from hostprep.provision.resources import CannotError, Item, Resource
from hostprep.provision.topics.apt_sources import AptSources
from hostprep.provision.topics.driver.cards import on_bus
from hostprep.provision.topics.driver.target_kernel import TargetKernel

_PIN = ("o=repo.radeon.com", 600)


def amd_stack(host: Host, apt: AptSources, kernel: TargetKernel) -> Iterator[Item]:
    about = host.snapshot[system]
    if about["architecture"] != "x86_64":
        raise CannotError("ROCm is built for amd64 only", "Set driver to false for this host.")
    suite = host.config.catalog.rocm_suites[about["release"]]
    if suite == "archive":
        apt.use_restricted()
        packages = apt.installing(apt.absent("rocm"), "ROCm, which the kernel's own driver runs")
    else:
        packages = _from_amd(host, apt, kernel, suite)
    yield from apt.with_sources([*packages, *kernel.new_series()])


def _from_amd(host: Host, apt: AptSources, kernel: TargetKernel, suite: str) -> list[Resource]:
    settings, pairs = host.config.driver, host.config.catalog.rocm
    present = _installed_rocm(apt)
    version = _as_in_urls(settings.rocm) if settings.rocm != "auto" else present or max(pairs, key=numbers)
    is_moving = present is not None and version != present
    is_working = host.snapshot[driver_signs]["kfd"] and all(gpu["driver"] for gpu in on_bus(host, "amd"))
    has_module = all(name in apt.installed for name in apt.entries("amdgpu"))
    # A desktop's graphics stay with the kernel's own driver.
    is_enough = is_working and (present is not None or host.snapshot[system]["desktop"]) and not settings.dkms
    needs_module = is_moving if has_module else not is_enough
    if present and not (is_moving or needs_module or apt.has_added("rocm")):
        return []

    amdgpu = version if numbers(version)[0] < 7 else pairs.get(version)
    if amdgpu is None:
        raise CannotError(f"no amdgpu driver is known for ROCm {version}", "Name it in catalog.rocm.")
    apt.blanks |= {"rocm": version, "amdgpu": amdgpu, "suite": suite}
    apt.use("rocm", _PIN)
    if numbers(version)[0] >= 7:
        apt.use("rocm-graphics")
    if needs_module or has_module:
        apt.use("amdgpu")

    packages = []
    if is_moving or not present:
        packages += _newest(apt, "rocm", f"ROCm {version}", "a job's next start")
    if needs_module:
        why = f"AMD's driver {amdgpu}, built by DKMS"
        packages += apt.installing(kernel.headers("") + kernel.extra_modules(), why, REBOOT)
        packages += _newest(apt, "amdgpu", why, REBOOT) + kernel.brought_up_to_date()
    return packages


def _installed_rocm(apt: AptSources) -> str | None:
    version = apt.installed.get("rocm-core")
    return version and _as_in_urls(version)


def _as_in_urls(version: str) -> str:
    """7.2 for 7.2.0.70200-43, and 7.0.1 for 7.0.1.70001-42."""
    major, minor, patch = [*numbers(version), 0][:3]
    return f"{major}.{minor}.{patch}" if patch else f"{major}.{minor}"


def _newest(apt: AptSources, group: str, why: str, needs: str) -> list[Resource]:
    """Of the repositories that are in use now, which may be older than what is installed."""
    packages = []
    for entry in apt.entries(group):
        if not apt.is_current:
            packages.append(apt.moving(entry.split(" | ")[0], "installed", why, needs))
        elif other := apt.find(entry, partial(ne, apt.installed.get(entry))):
            packages.append(apt.moving(other.name, other.version, why, needs))
        elif entry not in apt.installed:
            raise apt.missing(entry)
    return packages
