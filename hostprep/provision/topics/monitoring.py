"""Exporters for Prometheus, open to named addresses alone, and a timer that feeds them findings."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from hostprep.assets import render
from hostprep.bundle import node_program
from hostprep.config.schema import HostConfig
from hostprep.node.checks import metrics
from hostprep.node.probe.network import listeners
from hostprep.node.writer.reloads import DCGM_EXPORTER, NODE_EXPORTER
from hostprep.protocol import paths
from hostprep.protocol.changes import key
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import (
    EVERYTHING,
    Item,
    Note,
    Resource,
    file,
    keys,
    package,
    program_path,
    root_folder,
    running,
    unit_keys,
    upload,
)
from hostprep.provision.topics.apt_sources import AptSources, apt_reads
from hostprep.provision.topics.driver.cards import NvidiaCards, vendor_of
from hostprep.provision.topics.driver.present import (
    branch_of,
    cuda_pin,
    family_of,
    is_working,
    loaded_version,
)

_PORTS = {NODE_EXPORTER: 9100, DCGM_EXPORTER: 9400}
_PACKAGE = "prometheus-node-exporter"
_PRESET = "/etc/systemd/system-preset/10-hostprep.preset"
_SERVICE, _TIMER = "hostprep-metrics.service", "hostprep-metrics.timer"
_TOOLS = ("iftop", "iotop", "sysstat")
_CUDA_13_FROM_BRANCH = 580


def open_ports(config: HostConfig) -> list[int]:
    wanted = config.monitoring
    return [
        port for unit, port in _PORTS.items() if wanted.enabled and (wanted.dcgm or unit == NODE_EXPORTER)
    ]


def _fence_file(unit: str) -> str:
    return f"{paths.UNITS}/{unit}.d/hostprep.conf"


def _fence(host: Host, unit: str) -> Resource:
    """Written before the package comes, so that the exporter is never open to all."""
    allowed = host.config.monitoring.allow_from
    listen = f"{'' if allowed else '127.0.0.1'}:{_PORTS[unit]}"
    text = render(
        "exporter.conf.j2",
        is_dcgm=unit == DCGM_EXPORTER,
        allowed=allowed,
        listen=listen,
        folder=metrics.FOLDER,
    )
    why = "only monitoring.allow_from may scrape"
    return file(_fence_file(unit), text, why, stage="early", reloads=("systemd", "exporters"))


def _theirs(host: Host, unit: str) -> Note | None:
    is_taken = any(at["port"] == _PORTS[unit] and at["protocol"] == "tcp" for at in host.snapshot[listeners])
    if key("file", _fence_file(unit)) in host.owned or not (
        is_taken or host.snapshot.state("unit", unit) == "active"
    ):
        return None
    hint = f"Its textfile collector finds hostprep's metrics in {metrics.FOLDER}."
    remedy = hint if unit == NODE_EXPORTER else ""
    return Note(
        "held", f"port {_PORTS[unit]}", "an exporter of your own runs there, and is left as it is", remedy
    )


def _node_exporter(host: Host) -> Iterator[Item]:
    if theirs := _theirs(host, NODE_EXPORTER):
        yield theirs
        return
    why = "serves the host's metrics"
    # Else the package would switch itself on, and stay on without its fence after a rollback.
    preset = render("exporters.preset.j2", units=list(_PORTS))
    yield file(_PRESET, preset, "hostprep decides when the exporters run", stage="early")
    yield _fence(host, NODE_EXPORTER)
    yield package(_PACKAGE, why)
    yield from running(NODE_EXPORTER, why, comes_with=(key("package", _PACKAGE),))


def _findings(host: Host) -> Iterator[Item]:
    why, program = "publishes doctor's findings and the jobs' progress", program_path(node_program())
    policy = {"version": metrics.POLICY_VERSION, "site": asdict(host.config.check_policy)}
    yield file(metrics.POLICY_FILE, json.dumps(policy, indent=2) + "\n", "the checks' thresholds")
    yield root_folder(paths.PROGRAMS, why)
    yield upload(program, node_program(), why)
    for unit in (_SERVICE, _TIMER):
        text = render(f"{unit}.j2", program=program)
        yield file(f"{paths.UNITS}/{unit}", text, why, stage="job", reloads=("systemd",))
    yield from running(_TIMER, why, stage="job")


def _dcgm(host: Host) -> Iterator[Item]:
    if vendor_of(host) != "nvidia":
        yield Note("not_applicable", "DCGM", "there is no NVIDIA GPU", keeps=EVERYTHING)
    elif not (is_working(host) and (driver := loaded_version(host))):
        yield Note("deferred", "DCGM", "it needs the driver loaded", keeps=EVERYTHING)
    elif theirs := _theirs(host, DCGM_EXPORTER):
        yield theirs
    else:
        why, apt, cards = "serves the GPUs' metrics", AptSources(host), NvidiaCards.of(host)
        apt.use("cuda", cuda_pin(family_of(host, cards)))
        cuda = min(cards.cuda, 13 if branch_of(driver) >= _CUDA_13_FROM_BRANCH else 12)
        packages = apt.installing(apt.absent("dcgm", cuda=cuda), why)
        yield _fence(host, DCGM_EXPORTER)
        yield from apt.with_sources(packages)
        yield from running(DCGM_EXPORTER, why, stage="stack", comes_with=tuple(each.key for each in packages))


def _tools(host: Host) -> Iterator[Item]:
    why = "monitoring.tools asks for it"
    yield from (package(name, why) for name in _TOOLS)
    if vendor_of(host):
        apt = AptSources(host)
        apt.use_restricted()
        yield from apt.with_sources(apt.installing(apt.absent("nvtop"), why))


PARTS = [
    Part(
        "monitoring.exporter",
        lambda config: config.monitoring.enabled,
        lambda _: [
            key("package", _PACKAGE),
            *keys("file", _PRESET, _fence_file(NODE_EXPORTER)),
            *unit_keys(NODE_EXPORTER),
        ],
        _node_exporter,
        subject="node_exporter",
    ),
    Part(
        "monitoring.findings",
        lambda config: config.monitoring.enabled,
        lambda _: [
            *keys("file", metrics.POLICY_FILE, f"{paths.UNITS}/{_SERVICE}", f"{paths.UNITS}/{_TIMER}"),
            key("directory", paths.PROGRAMS),
            key("upload", program_path(node_program())),
            *unit_keys(_TIMER),
        ],
        _findings,
        subject="the metrics timer",
    ),
    Part(
        "monitoring.dcgm",
        lambda config: config.monitoring.enabled and config.monitoring.dcgm,
        lambda config: [
            *apt_reads(config),
            key("file", _fence_file(DCGM_EXPORTER)),
            *unit_keys(DCGM_EXPORTER),
        ],
        _dcgm,
        subject="DCGM",
    ),
    Part(
        "monitoring.tools",
        lambda config: config.monitoring.enabled and config.monitoring.tools,
        lambda config: [*apt_reads(config), *keys("package", *_TOOLS)],
        _tools,
    ),
]
