"""The text or the chat messages in one column of a row."""

import ast
import json
import math
import re
from typing import Any

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"} | {
    name: name for name in ("system", "developer", "user", "assistant", "tool")
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRowError(Exception):
    pass


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN, and a spreadsheet as an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def text_in(values: dict[str, Any], column: str, may_be_blank: bool = False) -> str:
    if column not in values:
        raise BadRowError(f"it has no {column!r}")
    value = "" if is_missing(values[column]) else values[column]
    if isinstance(value, (dict, list, bytes)):
        raise BadRowError(f"its {column!r} is not text")
    if not (may_be_blank or str(value).strip()):
        raise BadRowError(f"its {column!r} is empty")
    if _SURROGATE.search(str(value)):
        raise BadRowError(f"its {column!r} holds half of a character, as from text that was cut")
    return str(value)


def structure_in(values: dict[str, Any], column: str, wanted: str) -> Any:
    """A table's cell holds it as JSON or, when pandas wrote it, as Python."""
    if is_missing(value := values.get(column)):
        return None
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(parse(value)))
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            continue
    raise BadRowError(f"its {column!r} is text, and not {wanted}")


def messages_in(values: dict[str, Any], column: str, needs_answer: bool = False) -> list[Message]:
    listed = structure_in(values, column, "a list of messages")
    if not isinstance(listed, list) or not listed:
        raise BadRowError(f"it has no list of messages in {column!r}")
    messages = []
    for number, message in enumerate(listed, start=1):
        try:
            messages.append(_message(message))
        except BadRowError as error:
            raise BadRowError(f"message {number}: {error}") from None
    if needs_answer and not any(message["role"] == "assistant" for message in messages):
        raise BadRowError("no message is the assistant's")
    return messages


def history_in(values: dict[str, Any], column: str) -> list[Message]:
    """Earlier turns: messages, or Alpaca's pairs of a request and its answer."""
    if not (listed := structure_in(values, column, "a list of earlier turns")):
        return []
    if isinstance(listed, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in listed):
        turns = (turn for pair in listed for turn in zip(("user", "assistant"), pair))
        listed = [{"role": role, "content": content} for role, content in turns]
    return messages_in({column: listed}, column)


def _message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise BadRowError("it is not an object with a role and content")
    # ShareGPT's names. A column store fills in the keys that a message lacks, with nulls.
    names = {"from": "role", "value": "content"}
    own = {names.get(str(key), str(key)): value for key, value in message.items() if value is not None}
    role = text_in(own, "role").lower()
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _tool_calls(own)}
    if role not in _ROLES:
        raise BadRowError(f"its role is {role!r}, not system, user, assistant or tool")
    if isinstance(parts := own.get("content"), list) and all(isinstance(part, dict) for part in parts):
        own["content"] = "".join(text_in(part, "text") for part in parts)
    may_be_blank = bool(own.get("tool_calls")) or _ROLES[role] in ("system", "tool")
    content = text_in({"content": ""} | own if may_be_blank else own, "content", may_be_blank)
    return own | {"role": _ROLES[role], "content": content}


def _tool_calls(message: Message) -> list[dict[str, Any]]:
    found = structure_in(message, "content", "a function call")
    calls = found if isinstance(found, list) else [found]
    if not (calls and all(isinstance(call, dict) and "name" in call for call in calls)):
        raise BadRowError("its function call has no name")
    return [{"type": "function", "function": call} for call in calls]
