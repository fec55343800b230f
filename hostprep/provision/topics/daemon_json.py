"""Docker's daemon.json: hostprep's few keys are merged into what is there, and taken out the same way."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from hostprep.protocol.changes import State, key
from hostprep.provision.host import Host
from hostprep.provision.resources import CannotError, Resource, file_state

PATH = "/etc/docker/daemon.json"

Key = tuple[str, ...]
RUNTIME, CDI, DEFAULT_RUNTIME = ("runtimes", "nvidia"), ("features", "cdi"), ("default-runtime",)
_VALUES: dict[Key, object] = {
    RUNTIME: {"args": [], "path": "nvidia-container-runtime"},
    CDI: True,
    DEFAULT_RUNTIME: "nvidia",
}


def with_keys(host: Host, wanted: Collection[Key], optional: Collection[Key] = ()) -> Iterator[Resource]:
    """The `optional` ones are not worth a restart of Docker, and come only along with another change."""
    owned = host.owned.get(key("file", PATH))
    if not (wanted or owned):
        return
    now = host.snapshot.state("file", PATH)
    before = owned["original"] if owned else now
    present, settings, original = _parse(now), _parse(now), _parse(before)
    for name in _VALUES.keys() - {*wanted, *optional}:
        if _at(settings, name) == _VALUES[name]:
            _put(settings, name, _at(original, name))
    _add(settings, wanted)
    if settings != present:
        _add(settings, optional)

    state = now if settings == present else before
    if settings not in (present, original):
        text = json.dumps(settings, indent=4, ensure_ascii=False) + "\n"
        state = (now or file_state("")) | {"content": text}
    why = (
        "Docker learns of NVIDIA's runtime; its other settings stay"
        if wanted
        else "it is not wanted any more"
    )
    yield Resource("file", PATH, state, why, "stack", ("docker",))


def _parse(state: State) -> dict[str, Any]:
    remedy = "Fix it; it was left as it is."
    try:
        settings = json.loads(state["content"].strip() or "{}") if state else {}
    except ValueError as error:
        raise CannotError(f"{PATH} is not valid JSON ({error})", remedy) from None
    if isinstance(settings, dict) and all(isinstance(settings.get(n[0], {}), dict) for n in (RUNTIME, CDI)):
        return settings
    raise CannotError(f"{PATH} is not laid out as Docker's settings are", remedy)


def _add(settings: dict[str, Any], names: Collection[Key]) -> None:
    """The user's own value stays, except for a default runtime that they have asked to change."""
    for name in names:
        if name == DEFAULT_RUNTIME or _at(settings, name) is None:
            _put(settings, name, _VALUES[name])


def _at(settings: dict[str, Any], name: Key) -> object:
    return (settings.get(name[0], {}) if len(name) > 1 else settings).get(name[-1])


def _put(settings: dict[str, Any], name: Key, value: object) -> None:
    """None removes it, and its section if that is then empty."""
    section = settings.setdefault(name[0], {}) if len(name) > 1 else settings
    section[name[-1]] = value
    if value is None:
        del section[name[-1]]
        if len(name) > 1 and not section:
            del settings[name[0]]
