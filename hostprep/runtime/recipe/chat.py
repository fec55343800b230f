"""The chat template that training uses, and whether it does justice to an example."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers
from jinja2 import TemplateError
from trl.chat_template_utils import get_training_chat_template

from hostprep.errors import RefusalError
from hostprep.runtime.recipe.cells import BadRowError
from hostprep.runtime.recipe.rows import Example

_REASONED = {
    "messages": [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "<think>\nLet me see.\n</think>\n\nBecause."},
    ]
}
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANOTHER = "name a template in recipe.trainer.chat_template_path"


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template: str | None  # that the examples go through
    needs_turns: bool = False

    @classmethod
    def of(cls, tokenizer: Any, named: str | None, assistant_only_loss: bool) -> Chat:
        source = _with_named_template(tokenizer, named) if named else tokenizer
        own = cls(source, source.chat_template and source.get_chat_template(), assistant_only_loss)
        # DeepSeek-R1's, made for inference, cuts the reasoning out of an answer.
        if own.template is None or not (assistant_only_loss or (not named and own._spoils(_REASONED))):
            return own
        try:
            for_training = get_training_chat_template(source, require_prefix_preservation=False)
        except ValueError:
            if not assistant_only_loss:
                return own
            raise RefusalError(
                "recipe.trainer.assistant_only_loss needs a chat template that marks the assistant's turns "
                f"with {{% generation %}}, and this one does not. Leave it out, or {_ANOTHER}."
            ) from None
        return cls(source, for_training or own.template, assistant_only_loss)

    @property
    def tells_the_date(self) -> bool:
        """As Llama 3.2's template does, in every row."""
        return bool(_NOW.search(self.template or ""))

    def on(self, day: str) -> Chat:
        """With a template for which it is always that day."""
        when = datetime.fromisoformat(day)
        dated = _NOW.sub(lambda call: json.dumps(when.strftime(call[2])), self.template or "")
        return replace(self, template=dated)

    def check(self, example: Example) -> None:
        parts = [example.get(key) for key in ("messages", "prompt", "completion")]
        if not (messages := [message for part in parts if isinstance(part, list) for message in part]):
            if self.needs_turns:
                raise RefusalError("recipe.trainer.assistant_only_loss needs data with chat messages")
            return
        if self.template is None:
            raise RefusalError(
                "the data has chat messages, and the model's tokenizer has no chat template. Take an "
                f"instruction-tuned model, or {_ANOTHER}."
            )
        options = {"chat_template": self.template, "tools": json.loads(example.get("tools", "[]")) or None}
        options |= example.get("chat_template_kwargs", {})
        try:
            rendered = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRowError(f"the chat template refuses it: {error}") from None
        # Templates may reword a tool call, and drop the reasoning of earlier turns as they do in use.
        if (last := messages[-1])["role"] == "assistant" and not last.get("tool_calls"):
            kept = _unspaced(rendered)
            for piece in re.split("</?think>", last["content"]):
                if _unspaced(piece) not in kept:
                    raise BadRowError(f"the chat template drops {piece.strip()[:40]!r}; {_ANOTHER}")

    def _spoils(self, example: Example) -> bool:
        try:
            self.check(example)
        except BadRowError:
            return True
        return False


def with_template(tokenizer: Any, template: str | None) -> Any:
    other = copy.deepcopy(tokenizer)
    other.chat_template = template
    return other


def _with_named_template(tokenizer: Any, named: str) -> Any:
    if not named.endswith((".jinja", ".j2")):
        return transformers.AutoTokenizer.from_pretrained(named)
    if not Path(named).is_file():
        raise RefusalError(f"recipe.trainer.chat_template_path: there is no file {Path(named).absolute()}")
    return with_template(tokenizer, Path(named).read_text(encoding="utf-8"))


def _unspaced(text: str) -> str:
    return "".join(text.split())
