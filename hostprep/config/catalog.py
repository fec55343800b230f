"""The schema of `catalog`, whose defaults are the tables in catalog.yaml."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from hostprep.config.textfile import did_you_mean
from hostprep.config.values import Count, OneOrMany, Section, Text, Url, Version, matching, merged
from hostprep.config.yamlfile import read_yaml

_TABLES = read_yaml(Path(__file__).with_suffix(".yaml")).data

Modules = Literal["open", "proprietary"]


def _template(pattern: str, description: str, blanks: str) -> AfterValidator:
    def check(value: str) -> str:
        for blank in re.findall(r"\{(.*?)\}", value):
            if blank not in blanks.split():
                raise ValueError(f"{{{blank}}} is not one of {', '.join(blanks.split())}")
        if not re.fullmatch(pattern, re.sub(r"\{\w+\}", "x", value), re.ASCII):
            raise ValueError(f"{value!r} is not {description}")
        return value

    return AfterValidator(check)


_NAME = r"[a-z0-9][a-z0-9.+-]*[a-z0-9+]"
_PLACE = "distribution release digits codename architecture platform rocm amdgpu suite"

DeviceId = Annotated[Text, AfterValidator(str.lower), matching(r"[0-9a-f]{4}", "a device id such as 2330")]
Devices = Annotated[
    Text,
    AfterValidator(str.lower),
    matching(r"[0-9a-f]{4}(-[0-9a-f]{4})?", "an id or range such as 1e00-28ff"),
]
PackageChoices = Annotated[
    Text, _template(rf"{_NAME}( \| {_NAME})*", "a package's name", "branch open server flavour release cuda")
]
UrlPart = Annotated[Text, _template(r"[\w.:/~%+-]*", "part of a URL", _PLACE)]
KeyPlace = Annotated[Text, _template(r"[\w.:/~%+-]+", "a URL or part of one", f"{_PLACE} path")]


class Generation(Section):
    devices: Annotated[list[Devices], OneOrMany]
    modules: Annotated[list[Modules], OneOrMany]
    oldest: Count = 0
    newest: Count = 9999
    cuda: Count = 99
    torch: UrlPart = ""


class TorchBuilds(Section):
    url: Url
    cuda: Count
    driver: Count
    rocm: UrlPart
    pypi: dict[Version, Version]


class Repository(Section):
    url: Url
    path: UrlPart = ""
    suite: UrlPart = "/"
    component: UrlPart = ""
    key: Annotated[list[KeyPlace], OneOrMany]


class Catalog(Section):
    branch: Count
    open_from: Count
    generations: dict[Text, Generation]
    nvlink5: Annotated[list[DeviceId], OneOrMany]
    amd: Annotated[list[DeviceId], OneOrMany]
    cuda: dict[Version, Count]
    rocm: dict[Version, Version]
    rocm_suites: dict[Text, UrlPart]
    torch: TorchBuilds
    repositories: dict[Text, Repository]
    packages: dict[Text, Annotated[list[PackageChoices], Field(min_length=1), OneOrMany]]

    def generation_of(self, device: str) -> str | None:
        """`device` is a PCI id, such as 0x2330."""
        spans = [
            (int(devices[-4:], 16) - int(devices[:4], 16), name)
            for name, generation in self.generations.items()
            for devices in generation.devices
            if devices[:4] <= device.removeprefix("0x") <= devices[-4:]
        ]
        return min(spans)[1] if spans else None

    @model_validator(mode="before")
    @classmethod
    def _over_the_defaults(cls, value: object) -> object:
        return merged(_TABLES, {} if value is None else value)

    @field_validator("repositories", "packages", mode="before")
    @classmethod
    def _known_names(cls, table: object, info: ValidationInfo) -> object:
        assert isinstance(_TABLES, dict)
        known = list(_TABLES[info.field_name])
        for name in table if isinstance(table, dict) else ():
            if name not in known:
                hint = did_you_mean(name, known) or f"The names are {', '.join(known)}."
                raise ValueError(f"nothing uses {name!r}. {hint}")
        return table
