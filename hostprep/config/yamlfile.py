"""YAML with line numbers and without its traps.

Every scalar but null stays the text that was typed, and the schema decides what it means. So 3.10 is not
3.1, 0644 is not 420, and `no` is a boolean only where a boolean is wanted. A key with nothing after it is
an empty mapping, which is what a section becomes when all its lines are commented out.
"""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from hostprep.config.textfile import read_text
from hostprep.errors import InputError

MOST_VALUES = 100_000
MOST_DEPTH = 50

Location = tuple[str | int, ...]

_STANDARD = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    source: str
    data: object
    lines: dict[Location, int]

    def where(self, location: Location) -> str:
        """The place of `location`, or of as much of it as the file has, as "file:line"."""
        for length in range(len(location), -1, -1):
            if line := self.lines.get(location[:length]):
                return f"{self.source}:{line}"
        return self.source


def read_yaml(path: Path) -> Document:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, source: str) -> Document:
    root, builder = compose(text, source), _Builder(source)
    return Document(source, {} if root is None else builder.build(root, ()), builder.lines)


def compose(text: str, source: str) -> Node | None:
    try:
        return cast("Node | None", YAML(typ="safe", pure=True).compose(text))
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except YAMLError as error:
        raise InputError(f"{source}: this is not YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source}: values are nested more than {MOST_DEPTH} deep") from None


def yaml_text(data: object) -> str:
    """In the order given, and quoted so that Kubernetes' and Ray's YAML 1.1 read the same text."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.version = _Representer, (1, 1)
    writer.default_flow_style, writer.width = False, 2**20
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(data, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> ScalarNode:
        return self.represent_scalar(f"{_STANDARD}str", text, style="|" if "\n" in text else None)


_Representer.add_representer(str, _Representer.represent_text)


def _syntax_error(error: MarkedYAMLError, text: str, source: str) -> InputError:
    mark = error.problem_mark or error.context_mark
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    remedy = "Check the indentation, and put quotes around a value that holds ': ' or starts with a symbol."
    if error.context_mark and error.context_mark.line != mark.line and "flow" in (error.context or ""):
        remedy = f"Close the bracket that line {error.context_mark.line + 1} opens."
    if "\xa0" in text:
        pasted = text.count("\n", 0, text.index("\xa0")) + 1
        remedy = f"Line {pasted} has a no-break space, as text from a web page may; type a plain one."
    if "\t" in line:
        remedy = "Indent with spaces; YAML does not allow tabs there."
    return InputError(f"{source}:{mark.line + 1}: this is not valid YAML: {error.problem}", remedy)


class _Builder:
    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[Location, int] = {}
        self.count = 0

    def build(self, node: Node, location: Location) -> object:
        self.count += 1
        if self.count > MOST_VALUES or len(location) > MOST_DEPTH:
            raise self._error(node, f"more than {MOST_VALUES} values, or nested more than {MOST_DEPTH} deep")
        if not str(node.tag).startswith(_STANDARD):
            remedy = "Quote the value. Vaulted values belong in the inventory's variables."
            raise self._error(node, f"the tag {node.tag} is not supported", remedy)
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, MappingNode):
            return self._mapping(node, location)
        if not isinstance(node, ScalarNode):
            return [self.build(item, (*location, index)) for index, item in enumerate(node.value)]
        if node.tag == f"{_STANDARD}null":
            return None if node.value else {}
        return node.value

    def _mapping(self, node: MappingNode, location: Location) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._error(key, "a key must be plain text", "Put quotes around a value with '{{'.")
            if key.value in own:
                problem = f"{key.value!r} is already set on line {self.lines[(*location, key.value)]}"
                raise self._error(key, problem, "Keep one of the two.")
            if key.tag == f"{_STANDARD}merge":
                merged |= self._merged(value, location)
            else:
                self.lines[(*location, key.value)] = key.start_mark.line + 1
                own[key.value] = self.build(value, (*location, key.value))
        return merged | own

    def _merged(self, node: Node, location: Location) -> dict[str, object]:
        built = self.build(node, (*location, "<<"))
        merged: dict[str, object] = {}
        for mapping in built if isinstance(built, list) else [built]:
            if not isinstance(mapping, dict):
                raise self._error(node, "'<<' needs a mapping to merge")
            merged = mapping | merged
        return merged

    def _error(self, node: Node, problem: str, remedy: str = "") -> InputError:
        return InputError(f"{self.source}:{node.start_mark.line + 1}: {problem}", remedy)
