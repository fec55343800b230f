"""sysctl, transparent huge pages and the CPUs: set now, and in files that set them again at boot."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from hostprep.assets import render
from hostprep.config.schema import HostConfig
from hostprep.errors import UnsupportedError
from hostprep.node.probe.hardware import cpus
from hostprep.node.probe.system import system
from hostprep.node.writer.kinds.kernel_values import THP
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, Part, overridden
from hostprep.provision.resources import Item, Note, Resource, file, keys

_SYSCTL_FILE = "/etc/sysctl.d/90-hostprep.conf"
_TMPFILES = "/etc/tmpfiles.d/hostprep.conf"
_CPUFREQ_RULE = "/etc/udev/rules.d/90-hostprep-cpufreq.rules"

_GOVERNORS = "/sys/devices/system/cpu/cpufreq/policy*/scaling_governor"
_IDLE_LATENCIES = "/sys/devices/system/cpu/cpu[0-9]*/power/pm_qos_resume_latency_us"


@dataclass(frozen=True)
class Default:
    value: str
    why: str
    at_least: bool = False  # a host that already has more keeps it


_WINDOWS = Default("268435456", "lets one TCP stream fill a fast link between nodes", at_least=True)
_EVERY_MACHINE = {
    "vm.swappiness": Default("10", "keeps training processes in memory, rather than cached files")
}
_SERVERS = {
    "kernel.numa_balancing": Default("0", "moving pages between NUMA nodes stalls the ranks that use them")
}
_WITH_PEERS = {
    "net.core.rmem_max": _WINDOWS,
    "net.core.wmem_max": _WINDOWS,
    "net.ipv4.tcp_rmem": Default("4096 131072 268435456", _WINDOWS.why, at_least=True),
    "net.ipv4.tcp_wmem": Default("4096 16384 268435456", _WINDOWS.why, at_least=True),
    "net.core.netdev_max_backlog": Default("10000", "absorbs the bursts of an all-reduce", at_least=True),
}


def _sysctl_reads(config: HostConfig) -> list[str]:
    names = [*_EVERY_MACHINE, *_SERVERS, *_WITH_PEERS, *config.kernel.sysctl]
    return [key("file", _SYSCTL_FILE), *keys("sysctl", *names)]


def _sysctl(host: Host) -> Iterator[Item]:
    wanted: dict[str, Default | None] = {
        **_EVERY_MACHINE,
        **(_SERVERS if host.is_server else {}),
        **(_WITH_PEERS if host.has_peers else {}),
    }
    for name, value in host.config.kernel.sysctl.items():
        wanted[name] = None if value is None else Default(value, "set in kernel.sysctl")

    settings = []
    for name, setting in wanted.items():
        if setting is None:
            continue
        try:
            own = host.without_ours("sysctl", name)
        except UnsupportedError as error:
            yield Note("not_applicable", name, error.message)
            continue
        value = _no_lower(setting.value, own) if setting.at_least else setting.value
        if conflict := host.conflict(name, value, _SYSCTL_FILE):
            yield overridden(name, conflict, keys("sysctl", name))
        else:
            settings.append(Resource("sysctl", name, value, setting.why))
    # The values come first: one that the kernel refuses never reaches the file that a boot reads.
    yield from settings
    if settings:
        yield file(_SYSCTL_FILE, render("sysctl.conf.j2", settings=settings), "sets them again at boot")


def _no_lower(floor: str, own: str) -> str:
    """Field by field."""
    return " ".join(
        str(max(int(least), int(had))) for least, had in zip(floor.split(), own.split(), strict=True)
    )


@dataclass(frozen=True)
class Knob:
    setting: str  # as the probe of conflicting settings names it
    subject: str
    pattern: str
    value: str | None
    why: str


def _knobs(config: HostConfig) -> list[Knob]:
    kernel = config.kernel
    latency = None if kernel.max_idle_latency_us is None else str(kernel.max_idle_latency_us)
    knobs = [
        Knob("thp", "THP", f"{THP}/enabled", kernel.thp, "decides which memory gets huge pages (kernel.thp)"),
        Knob(
            "thp_defrag",
            "THP defrag",
            f"{THP}/defrag",
            kernel.thp_defrag,
            "a page fault should not wait for compaction",
        ),
        Knob(
            "governor",
            "CPU governor",
            _GOVERNORS,
            kernel.governor,
            "data loaders should not wait for a core to speed up",
        ),
        Knob(
            "idle_latency",
            "C-state limit",
            _IDLE_LATENCIES,
            latency,
            "cores in deep sleep answer the GPU and NIC late",
        ),
    ]
    return [knob for knob in knobs if knob.value is not None]


def _sysfs_reads(config: HostConfig) -> list[str]:
    return [
        *keys("file", _TMPFILES, _CPUFREQ_RULE),
        *keys("sysfs", *(knob.pattern for knob in _knobs(config))),
    ]


def _sysfs(host: Host) -> Iterator[Item]:
    kept = []
    for knob in _knobs(host.config):
        assert knob.value is not None
        try:
            paths = _paths_for(host, knob)
        except UnsupportedError as error:
            yield Note("not_applicable", knob.subject, error.message)
            continue
        if conflict := host.conflict(knob.setting, knob.value):
            yield overridden(knob.subject, conflict, keys("sysfs", *paths))
        else:
            yield from (Resource("sysfs", path, knob.value, knob.why) for path in paths)
            kept.append(knob)
    if kept and not host.snapshot[system]["systemd"]:
        yield Note("not_applicable", "setting these again at boot", "systemd is not running here")
    elif kept:
        yield file(_TMPFILES, render("tmpfiles.conf.j2", knobs=kept), "sets them again at boot")
        if any(knob.pattern == _GOVERNORS for knob in kept):
            rule = render("udev-cpufreq.rules.j2", tmpfiles=_TMPFILES)
            yield file(_CPUFREQ_RULE, rule, "a cpufreq driver that is a module may load after that")


def _paths_for(host: Host, knob: Knob) -> list[str]:
    cpu = host.snapshot[cpus]
    if knob.pattern == _GOVERNORS and knob.value not in cpu["governors"]:
        offered = f"its driver offers only {', '.join(cpu['governors'])}"
        raise UnsupportedError(offered if cpu["governors"] else "this machine has no cpufreq, like most VMs")
    if knob.pattern == _IDLE_LATENCIES and not cpu["idle_driver"]:
        raise UnsupportedError("this machine has no cpuidle driver")
    paths = host.matching("sysfs", lambda path: fnmatch(path, knob.pattern))
    if not paths:
        raise UnsupportedError("this kernel has no such setting")
    # Raises where the setting is missing or read-only; the other paths of a pattern are alike.
    host.snapshot.state("sysfs", paths[0])
    return paths


def _enabled(config: HostConfig) -> bool:
    return config.kernel.enabled


PARTS = [
    Part("kernel.sysctl", _enabled, _sysctl_reads, _sysctl),
    Part("kernel.sysfs", _enabled, _sysfs_reads, _sysfs),
]
