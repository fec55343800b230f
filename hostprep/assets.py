"""Where the playbooks and templates are, and how a template is rendered."""

import os
import re
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).parent
# An editable install imports the checkout, where the folders lie beside the package.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

PLAYBOOKS = _DATA / "playbooks"
STARTER = _DATA / "templates" / "starter"
RAY_ENTRY_POINT = _DATA / "templates" / "export" / "train_on_ray.py"


def render(template: str, **values: object) -> str:
    """Render a file of templates/ or systemd/. Values are inserted as text and never evaluated."""
    return _environment().get_template(template).render(**values)


def _unit_text(value: str) -> str:
    return value.replace("%", "%%")


def _unit_word(value: str) -> str:
    return '"' + _unit_text(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def mount_units(paths: list[str]) -> list[str]:
    """The names that systemd has for mounts at or above these paths."""
    points = {at for path in map(PurePosixPath, paths) for at in (path, *path.parents) if at.name}
    return sorted(mount_unit(str(at)) for at in points)


def mount_unit(point: str) -> str:
    return f"{_unit_name(point.strip('/'))}.mount"


def _unit_name(path: str) -> str:
    escaped = re.sub(rb"^\.|[^\w:./]", lambda found: b"\\x%02x" % found[0][0], os.fsencode(path))
    return escaped.decode().replace("/", "-")


def _environment_value(value: str) -> str:
    """Quote so that both systemd's EnvironmentFile= and a shell read back the same text."""
    return '"' + "".join(f"\\{char}" if char in '\\"$`' else char for char in value) + '"'


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # most commands render nothing

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_DATA / "templates", _DATA / "systemd"]),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["managed"] = "Written by hostprep; the next apply replaces any edit."
    environment.filters.update(
        unit_text=_unit_text, unit_word=_unit_word, mount_units=mount_units, env_value=_environment_value
    )
    return environment
