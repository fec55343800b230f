"""The kernel that a driver's module is made for."""

from hostprep.node.probe.kernels import kernels, refuses_own_modules
from hostprep.node.probe.system import system
from hostprep.protocol.changes import REBOOT
from hostprep.provision.host import Host
from hostprep.provision.resources import CannotError, Resource
from hostprep.provision.topics.apt_sources import AptSources, Choice

_METAPACKAGES = ("linux-{}", "linux-image-{}", "linux-headers-{}", "linux-modules-extra-{}", "linux-tools-{}")


class TargetKernel:
    """The series that the host follows once the plan is carried out. `uname -r` does not tell that."""

    def __init__(self, host: Host, apt: AptSources) -> None:
        self._host, self._sources = host, apt
        about, found = host.snapshot[system], host.snapshot[kernels]
        self.series, self.flavour = found["series"], found["flavour"]
        self.is_new_series = False
        if about["container"] and not self.series:
            is_ubuntu = about["distribution"] == "ubuntu"
            self.series = self.flavour = "generic" if is_ubuntu else apt.blanks["architecture"]
        if host.config.driver.hwe_kernel and "-hwe-" not in (self.series or ""):
            if about["distribution"] != "ubuntu" or self.flavour != "generic":
                problem = f"only Ubuntu's generic kernel has an HWE series; this is {found['running']}"
                raise CannotError(problem, "Take driver.hwe_kernel out for this host.")
            self.series = self.flavour = apt.entries("hwe")[0].removeprefix("linux-")
            self.is_new_series = True

    def new_series(self) -> list[Resource]:
        names = self._sources.entries("hwe") if self.is_new_series else []
        choices = [self._sources.find(name) or Choice(name, None) for name in names]
        return self._sources.installing(choices, "driver.hwe_kernel asks for it", REBOOT)

    def brought_up_to_date(self) -> list[Resource]:
        """Modules and headers exist for the newest kernel, and would bring in only half of it."""
        names = [pattern.format(self.series) for pattern in _METAPACKAGES]
        newest = [self._sources.find(name) for name in names if name in self._sources.installed]
        return self._sources.installing(
            list(filter(None, newest)), "the kernel moves with the driver", REBOOT
        )

    def extra_modules(self) -> list[Choice]:
        """Cloud kernels leave out the drivers for InfiniBand and amdgpu's helpers."""
        entries = self._sources.entries("extra-modules", flavour=self.flavour) if self.series else []
        found = filter(None, map(self._sources.find, entries))
        return [choice for choice in found if choice.name not in self._sources.installed]

    def headers(self, instead: str) -> list[Choice]:
        """For DKMS. `instead` says how else to get a module past Secure Boot."""
        if self._host.snapshot[refuses_own_modules]:
            raise CannotError(
                "Secure Boot is on, and would refuse a module that DKMS builds; nothing was installed",
                f"{instead}Switch it off in the firmware, or enrol DKMS's key with `mokutil --import` "
                "and confirm it at the machine's console. Then apply again.",
            )
        found = self._host.snapshot[kernels]
        if self.series:
            name = f"linux-headers-{self.series}"
            return [] if name in self._sources.installed else [self._sources.find(name) or Choice(name, None)]
        return [] if found["has_headers"] else [Choice(f"linux-headers-{found['running']}", None)]
