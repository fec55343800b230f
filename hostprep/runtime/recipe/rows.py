"""From a data set's rows, whatever their columns are called, to the examples that TRL takes."""

from __future__ import annotations

import json
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import DataSettings
from hostprep.runtime.recipe.cells import BadRowError, Message, history_in, messages_in, structure_in, text_in
from hostprep.runtime.recipe.files import Row

Example = dict[str, Any]

_RESPONSES = ("response", "output", "answer", "completion")
# By kind of row, each role with its usual names. A row of several kinds is taken as the first.
_USUAL_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "messages": {"messages": ("messages", "conversations", "conversation")},
    "completion": {"prompt": ("prompt",), "completion": ("completion",)},
    "instruction": {"instruction": ("instruction", "question", "prompt", "input"), "response": _RESPONSES},
    "text": {"text": ("text",)},
}
_INPUTS = ("input", "context")
_SYSTEM_PROMPTS = ("system", "system_prompt")
_NO_COLUMN = "\0"  # a table from pandas has one whose name is empty
_HEADINGS = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
_MOST_REPORTED = 10


@dataclass(frozen=True)
class Form:
    """How the rows of one data set are read."""

    kind: str
    columns: dict[str, str]  # by role
    template: str | None
    has_chat_template: bool

    @classmethod
    def of(cls, values: dict[str, Any], data: DataSettings, has_chat_template: bool) -> Form:
        names = {str(name).lower(): name for name in values}
        kinds = {"instruction": {"response": _RESPONSES}} if data.template else _USUAL_NAMES
        for kind, roles in kinds.items():
            columns = {
                role: data.columns.get(role) or next((names[name] for name in usual if name in names), "")
                for role, usual in roles.items()
            }
            allowed = {*roles, "input"} if kind == "instruction" else set(roles)
            if set(data.columns) <= allowed and set(columns.values()) <= set(values) - {""}:
                return cls(kind, columns | data.columns, data.template, has_chat_template)
        wanted = " and ".join(data.columns.values()) or "text, messages, or instruction and response"
        raise BadRowError(
            f"it has the columns {', '.join(map(str, values)) or '(none)'}, and not {wanted}; "
            "name the right ones in recipe.data.columns"
        )

    def example(self, values: dict[str, Any]) -> Example | None:
        """None for blank text, which many data sets have between their paragraphs."""
        if self.kind == "text":
            text = text_in(values, self.columns["text"], may_be_blank=True)
            return {"text": text} if text.strip() else None
        if self.kind == "messages":
            messages = messages_in(values, self.columns["messages"], needs_answer=True)
            return {"messages": self._opened(values, messages), **_for_the_template(values)}
        return self._completion(values) if self.kind == "completion" else self._instruction(values)

    def _completion(self, values: dict[str, Any]) -> Example:
        prompt, completion = self.columns["prompt"], self.columns["completion"]
        if not isinstance(values.get(prompt), list):
            return {"prompt": text_in(values, prompt), "completion": text_in(values, completion)}
        if isinstance(values.get(completion), list):
            answer = messages_in(values, completion, needs_answer=True)
        else:
            answer = [{"role": "assistant", "content": text_in(values, completion)}]
        asked = self._opened(values, messages_in(values, prompt))
        return {"prompt": asked, "completion": answer, **_for_the_template(values)}

    def _instruction(self, values: dict[str, Any]) -> Example:
        response = text_in(values, self.columns["response"])
        if self.template:
            pieces = string.Formatter().parse(self.template)
            filled = (text + (text_in(values, name, True) if name else "") for text, name, _, _ in pieces)
            return {"prompt": "".join(filled), "completion": response}
        request = text_in(values, self.columns["instruction"])
        more = self.columns.get("input") or self._beside(values, _INPUTS)
        if more in values and (context := text_in(values, more, may_be_blank=True)).strip():
            request += f"\n\n{context}"
        earlier = history_in(values, self._beside(values, ("history",)))
        asked = self._opened(values, [*earlier, {"role": "user", "content": request}])
        if not self.has_chat_template:
            turns = (f"{_HEADINGS.get(turn['role'], '')}{turn['content']}\n\n" for turn in asked)
            return {"prompt": "".join(turns) + _HEADINGS["assistant"], "completion": response}
        answer = [{"role": "assistant", "content": response}]
        return {"prompt": asked, "completion": answer, **_for_the_template(values)}

    def _opened(self, values: dict[str, Any], messages: list[Message]) -> list[Message]:
        """With the system prompt that some data sets keep in a column of its own."""
        column = self._beside(values, _SYSTEM_PROMPTS)
        system = text_in(values, column, may_be_blank=True) if column in values else ""
        if system.strip() and messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        return messages

    def _beside(self, values: dict[str, Any], usual: tuple[str, ...]) -> str:
        unused = (name for name in values if name not in self.columns.values())
        return next((name for name in unused if str(name).lower() in usual), _NO_COLUMN)


def _for_the_template(values: dict[str, Any]) -> Example:
    tools = structure_in(values, "tools", "a list of tools") or []
    options = structure_in(values, "chat_template_kwargs", "an object") or {}
    if not isinstance(options, dict):
        raise BadRowError("its 'chat_template_kwargs' is not an object")
    told = {name: value for name, value in options.items() if value is not None}
    return {"tools": json.dumps(tools, default=str), "chat_template_kwargs": told}


@dataclass
class RowReader:
    """Turns rows into examples, and keeps count of those that are no good."""

    data: DataSettings
    has_chat_template: bool
    check: Callable[[Example], None] = lambda _: None  # may raise BadRowError
    good: int = 0
    bad: int = 0
    problems: list[str] = field(default_factory=list)
    has_seen_input: bool = False  # a row may leave it out, so only all of them show a slip in its name

    def examples(self, rows: Iterable[Row]) -> Iterator[Example]:
        form, shape = None, None
        for row in rows:
            try:
                if row.problem or not isinstance(row.values, dict):
                    raise BadRowError(row.problem or "it is not an object with columns, in braces")
                self.has_seen_input |= self.data.columns.get("input") in row.values
                form = form or Form.of(row.values, self.data, self.has_chat_template)
                if (example := form.example(row.values)) is None:
                    continue
                shape = shape or list(map(type, example.values()))
                if shape != list(map(type, example.values())):
                    raise BadRowError("one of this and the first row has messages, and the other plain text")
                self.check(example)
            except BadRowError as error:
                self.bad += 1
                if self.bad <= _MOST_REPORTED:
                    self.problems.append(f"{row.place}: {error}")
                continue
            self.good += 1
            yield example

    def report(self) -> str:
        more = [f"and {self.bad - _MOST_REPORTED} more"] if self.bad > _MOST_REPORTED else []
        count = f"{self.bad} of {self.good + self.bad} rows {'is' if self.bad == 1 else 'are'} bad:"
        return "\n  ".join([count, *self.problems, *more])

    def insist(self, source: str) -> None:
        if self.bad and not (self.data.skip_bad_rows and self.good):
            remedy = "\nFix them, or set recipe.data.skip_bad_rows." if self.good else ""
            raise RefusalError(self.report() + remedy)
        if not self.good:
            raise RefusalError(f"{source} has no rows")
        if (name := self.data.columns.get("input")) and not self.has_seen_input:
            raise RefusalError(f"recipe.data.columns.input: no row of {source} has a column {name!r}")
