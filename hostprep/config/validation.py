"""pydantic's complaints, retold with the file, the line and what was probably meant."""

from collections.abc import Callable, Iterator
from types import UnionType
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from hostprep.config.textfile import did_you_mean
from hostprep.config.yamlfile import Location
from hostprep.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)

_MOST_REPORTED = 10
_EXPECTED = {
    "string_type": "a single value",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "list_type": "a list, such as [a, b]",
    "dict_type": "keys and values, such as {name: value}",
    "model_type": "keys and values, such as {name: value}",
}


def validate(model: type[Schema], data: object, where: Callable[[Location], str]) -> Schema:
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        by_place: dict[Location, list[ErrorDetails]] = {}
        # A mistyped key explains the missing one, so it comes first.
        for error in sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden"):
            by_place.setdefault(_place(data, error), []).append(error)
        lines = [
            f"{where(place)}: {_explain(model, place, errors)}"
            for place, errors in by_place.items()
            if not any(len(other) > len(place) and other[: len(place)] == place for other in by_place)
        ]
        raise InputError("\n".join(lines[:_MOST_REPORTED])) from None


def dotted(location: Location) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")


def _place(data: object, error: ErrorDetails) -> Location:
    """The error's location without the names that pydantic adds for the branches of a union."""
    place: list[str | int] = []
    for step in error["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]  # type: ignore[index]
            place.append(step)
    return (*place, error["loc"][-1]) if error["type"] == "missing" else tuple(place)


def _explain(model: type[BaseModel], place: Location, errors: list[ErrorDetails]) -> str:
    first = errors[0]
    if first["type"] == "extra_forbidden":
        return f"unknown key {dotted(place)!r}. {_suggest_key(model, place)}"
    if first["type"] == "missing":
        return f"{dotted(place)!r} is missing"
    prefix = f"{dotted(place)}: " if place else ""
    for error in errors:
        if error["type"] == "value_error":
            return prefix + error["msg"].removeprefix("Value error, ")
    expected = " or ".join(dict.fromkeys(map(_expected, errors)))
    choices = first.get("ctx", {}).get("expected", "").split("'")[1::2]
    hint = did_you_mean(first["input"], choices) if isinstance(first["input"], str) else ""
    return f"{prefix}expected {expected}, found {_show(first['input'])}. {hint}".rstrip()


def _expected(error: ErrorDetails) -> str:
    if error["type"] == "too_short":
        return "at least one item"
    return _EXPECTED.get(error["type"]) or error["msg"].removeprefix("Input should be ")


def _show(value: object) -> str:
    if value is None or value == {}:
        return "nothing"
    if isinstance(value, dict | list):
        return "keys and values" if isinstance(value, dict) else "a list"
    return repr(value if len(str(value)) < 60 else f"{str(value)[:57]}...")


def _suggest_key(model: type[BaseModel], place: Location) -> str:
    typed, keys = str(place[-1]), list(_keys(model))
    siblings = [key[-1] for key in keys if key[:-1] == place[:-1]]
    elsewhere = [dotted(key) for key in keys if typed in (key[-1], dotted(key))]
    if elsewhere:
        return f"It belongs at {elsewhere[0]}, with each name nested under the one before."
    if siblings:
        return did_you_mean(typed, siblings) or f"The keys here are {', '.join(siblings)}."
    return ""


def _keys(model: type[BaseModel], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (*above, name)
        if inner := section_of(field):
            yield from _keys(inner, (*above, name))


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    kinds = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
