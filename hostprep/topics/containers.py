"""Docker, and the NVIDIA Container Toolkit that hands it the GPUs."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hostprep.config.schema import HostConfig
from hostprep.node.changes import State, key
from hostprep.node.dpkg import numbers, upstream
from hostprep.node.machine import UnsupportedError
from hostprep.node.probe.archive import installed, sources
from hostprep.node.probe.system import accounts, system
from hostprep.topics.access.firewall import DOCKER_BYPASSES_UFW
from hostprep.topics.archive import Archive, Choice, archive_reads
from hostprep.topics.driver.cards import has_usable, is_guest
from hostprep.topics.host import Host, Part, service
from hostprep.topics.resources import (
    CannotError,
    Item,
    Note,
    Resource,
    file_state,
    keys,
    membership,
    unit_keys,
)

_DAEMON_JSON = "/etc/docker/daemon.json"
_ENGINES = ("docker-ce", "docker.io", "moby-engine")
_SNAP = "/var/snap/docker"
_CDI_UNITS = ("nvidia-cdi-refresh.path", "nvidia-cdi-refresh.service")
_CDI_FROM = [1, 18]
_STALE = re.compile(
    r"nvidia\.github\.io/(nvidia-docker|nvidia-container-runtime|libnvidia-container/(?!(stable|experimental)/deb))"
)

# All that hostprep ever sets in daemon.json.
_RUNTIME, _CDI, _DEFAULT = ("runtimes", "nvidia"), ("features", "cdi"), ("default-runtime",)
_VALUES: dict[tuple[str, ...], object] = {
    _RUNTIME: {"args": [], "path": "nvidia-container-runtime"},
    _CDI: True,
    _DEFAULT: "nvidia",
}


def _has_docker(host: Host) -> bool:
    return any(name in host.snapshot[installed] for name in _ENGINES)


def _is_wanted(host: Host) -> bool:
    asked, about = host.config.containers.enabled, host.snapshot[system]
    if asked == "auto":
        asked = (has_usable(host, "nvidia") or has_usable(host, "amd")) and (
            _has_docker(host) or not about["desktop"]
        )
    if asked and is_guest(host):
        raise UnsupportedError("this is itself a container, without a systemd to run Docker")
    if asked and host.snapshot.state("directory", _SNAP) and not _has_docker(host):
        raise UnsupportedError("Docker is a snap here, which brings its own GPU support")
    return asked


def _docker(host: Host) -> Iterator[Item]:
    if not _is_wanted(host):
        return
    settings, archive = host.config.containers, Archive(host)
    # docker.io would throw Docker's own containerd out.
    packaging = "docker-ce" if "containerd.io" in archive.installed else settings.docker
    if archive.has_added("docker") or (packaging == "docker-ce" and not _has_docker(host)):
        archive.use("docker")
    names = [] if _has_docker(host) else archive.entries(packaging)
    if (
        packaging == "docker.io"
        and names
        and archive.blanks["distribution"] == "debian"
        and archive.blanks["release"] != "12"
    ):
        names.append("docker-cli")
    why = "runs containers"
    yield from archive.with_sources(
        archive.installing([Choice(name, None) for name in names if name not in archive.installed], why)
    )
    if names and host.config.access.enabled and host.config.access.firewall.enabled:
        yield DOCKER_BYPASSES_UFW
    if names or key("enablement", "docker.service") in host.owned:
        yield from service(
            host, "docker.service", why, stage="stack", comes_with=("package:docker.io",) * bool(names)
        )
    for user in settings.users:
        if user not in host.snapshot[accounts] and not (
            host.config.training.enabled and user == host.config.training.user
        ):
            raise CannotError(f"there is no user {user} on this host", "Correct containers.users.")
        yield membership(user, "docker", "listed in containers.users; this equals root")


def _nvidia(host: Host) -> Iterator[Item]:
    if not (_is_wanted(host) and has_usable(host, "nvidia")):
        yield from _daemon_json(host, [])
        return
    archive = Archive(host)
    archive.use("container-toolkit")
    yield from _stale_lists(host)
    packages = archive.installing(archive.absent("container-toolkit"), "hands the GPUs to containers")
    yield from archive.with_sources(packages)
    yield from _daemon_json(host, [_RUNTIME, _CDI, *[_DEFAULT] * host.config.containers.default_runtime])

    version = archive.installed.get(archive.entries("container-toolkit")[0])
    if version and numbers(upstream(version)) < _CDI_FROM:
        remedy = "`hostprep apply --upgrade` brings one that does."
        yield Note(
            "warning", "CDI", f"the toolkit {upstream(version)} does not keep its CDI devices current", remedy
        )
    elif version:
        why = "keeps the CDI devices current, which a daemon-reload cannot take from a container"
        for unit in _CDI_UNITS:
            if host.snapshot.state("enablement", unit) != "masked":
                yield Resource("enablement", unit, "enabled", why, "stack")


def _stale_lists(host: Host) -> Iterator[Note]:
    entries = host.snapshot[sources]["entries"]
    for path in dict.fromkeys(source["file"] for source in entries if _STALE.search(source["uri"])):
        reason = "it lists a repository that NVIDIA has retired, and can stop apt with a Signed-By conflict"
        yield Note("warning", path, reason, "Remove those lines; one repository now serves every release.")


def _daemon_json(host: Host, wanted: list[tuple[str, ...]]) -> Iterator[Resource]:
    """Merged into what is there. What hostprep added and does not want any more is taken out the same way."""
    owned = host.owned.get(key("file", _DAEMON_JSON))
    if not (wanted or owned):
        return
    now = host.snapshot.state("file", _DAEMON_JSON)
    before = owned["original"] if owned else now
    present, settings, original = _parse(now), _parse(now), _parse(before)
    for path, value in _VALUES.items():
        if path in wanted and (path == _DEFAULT or _at(settings, path) is None):
            _put(settings, path, value)
        elif path not in wanted and _at(settings, path) == value:
            _put(settings, path, _at(original, path))
    if settings == present:
        state = now
    elif settings == original:
        state = before
    else:
        state = (now or file_state("")) | {
            "content": json.dumps(settings, indent=4, ensure_ascii=False) + "\n"
        }
    why = (
        "Docker learns of NVIDIA's runtime and CDI; its other settings stay"
        if wanted
        else "not in the configuration any more"
    )
    yield Resource("file", _DAEMON_JSON, state, why, "stack", ("docker",))


def _parse(state: State) -> dict[str, Any]:
    try:
        settings = json.loads(state["content"].strip() or "{}") if state else {}
    except ValueError as error:
        raise CannotError(
            f"{_DAEMON_JSON} is not valid JSON ({error})", "Mend it; it was left as it is."
        ) from None
    sections = (
        [settings, *(settings.get(path[0], {}) for path in (_RUNTIME, _CDI))]
        if isinstance(settings, dict)
        else [settings]
    )
    if not all(isinstance(section, dict) for section in sections):
        raise CannotError(
            f"{_DAEMON_JSON} is not laid out as Docker's settings are", "Mend it; it was left as it is."
        )
    return dict(settings)


def _at(settings: dict[str, Any], path: tuple[str, ...]) -> object:
    return (settings.get(path[0], {}) if len(path) > 1 else settings).get(path[-1])


def _put(settings: dict[str, Any], path: tuple[str, ...], value: object) -> None:
    """None removes it, and its section if that is then empty."""
    section = settings.setdefault(path[0], {}) if len(path) > 1 else settings
    section[path[-1]] = value
    if value is None:
        del section[path[-1]]
        if len(path) > 1 and not section:
            del settings[path[0]]


def _docker_reads(config: HostConfig) -> list[str]:
    users = config.containers.users
    return [
        *archive_reads(config),
        "package:docker.io",
        key("directory", _SNAP),
        *unit_keys("docker.service"),
        *keys("user", *users),
        *keys("membership", *(f"{user} in docker" for user in users)),
    ]


# Always planned, even when switched off: daemon.json is others' file too, and is never just put back.
PARTS = [
    Part("containers.docker", lambda _: True, _docker_reads, _docker),
    Part(
        "containers.nvidia",
        lambda _: True,
        lambda _: [f"file:{_DAEMON_JSON}", *keys("enablement", *_CDI_UNITS)],
        _nvidia,
    ),
]
