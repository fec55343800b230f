"""Finding hostprep.yaml, and laying a host's inventory variables over it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hostprep.config.schema import Config, HostConfig
from hostprep.config.storage import spelled_out
from hostprep.config.textfile import did_you_mean
from hostprep.config.validation import validate
from hostprep.config.values import merged
from hostprep.config.yamlfile import Document, parse_yaml, read_yaml
from hostprep.errors import InputError

FILE_NAME = "hostprep.yaml"
VARIABLE_PREFIX = "hostprep_"


@dataclass(frozen=True)
class Settings:
    path: Path | None  # None for the built-in defaults
    document: Document
    config: Config
    is_named: bool = False  # by --config

    def for_host(self, variables: Mapping[str, object], origin: Callable[[str], str]) -> HostConfig:
        """`origin` says where the inventory sets a variable; it is asked only for an error."""
        if not variables:
            return self.config
        assert isinstance(self.document.data, dict)
        data = {key: value for key, value in self.document.data.items() if key in HostConfig.model_fields}
        for variable, value in variables.items():
            key = variable.removeprefix(VARIABLE_PREFIX)
            if key not in HostConfig.model_fields:
                known = [VARIABLE_PREFIX + name for name in HostConfig.model_fields]
                remedy = did_you_mean(variable, known) or f"The variables are {', '.join(known)}."
                raise InputError(f"{origin(variable)}: unknown variable {variable!r}", remedy)
            # An INI inventory hands over as text what is not a Python literal.
            if isinstance(value, str) and value.lstrip().startswith("{"):
                value = parse_yaml(value, origin(variable)).data
            base = data.get(key, {})
            if key == "storage":
                base, value = spelled_out(base, is_base=True), spelled_out(value, is_base=False)
            data[key] = merged(base, value)

        return validate(HostConfig, data, lambda location: origin(f"{VARIABLE_PREFIX}{location[0]}"))


def load_settings(named: Path | None, inventories: Sequence[str] = ()) -> Settings:
    beside = [Path(name) if Path(name).is_dir() else Path(name).parent for name in inventories]
    folders = [Path(), *beside, *(folder.parent for folder in map(Path, inventories) if folder.is_dir())]
    path = named or next((folder / FILE_NAME for folder in folders if (folder / FILE_NAME).exists()), None)
    if path is None:
        for stray in (folder / "hostprep.yml" for folder in folders):
            if stray.exists():
                remedy = f"Rename it to {FILE_NAME}, or name it with --config."
                raise InputError(f"{stray} would be ignored", remedy)
    document = read_yaml(path) if path else Document("the defaults", {}, {})
    return Settings(path, document, validate(Config, document.data, document.where), named is not None)
