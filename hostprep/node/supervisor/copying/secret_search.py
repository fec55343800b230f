"""Which of a job's secrets keep a result file out of the copy."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hostprep.node.supervisor.masking import usual_spellings
from hostprep.node.supervisor.saves import describes_a_model, is_weights

# A shorter value, or a short word, is in many a file by chance.
_SHORTEST_SECRET, _SHORTEST_SECRET_WORD = 8, 20
_CREDENTIAL_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|PWD|CRED|AUTH|WEBHOOK|(^|_)PAT$", re.IGNORECASE)
# A password or a signature in an address, or a long run of letters and digits.
_CREDENTIAL_VALUE = re.compile(r"://.*[@?]|[A-Za-z0-9]{20}")
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\..*|merges\.txt|.*\.(model|tiktoken)")
_PICKLED_SETTINGS = re.compile(r"(.*[_-])?(args|arguments|config|hparams|opts?|options|settings)\.\w+")


class SecretSearch:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        found = {name: value for name, value in secrets.items() if _is_distinctive(value)}
        self._all = _forms_of(found.values())
        self._credentials = _forms_of(
            value
            for name, value in found.items()
            if _CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.search(value)
        )

    def forms_for(self, path: Path) -> list[bytes]:
        """A model does not load without its files, and `secrets` may also hold a model's or a user's name."""
        if _VOCABULARY.fullmatch(path.name) or (
            is_weights(path) and not _PICKLED_SETTINGS.fullmatch(path.name)
        ):
            return []
        return self._credentials if describes_a_model(path) else self._all


def _is_distinctive(value: str) -> bool:
    return len(value) >= (_SHORTEST_SECRET_WORD if value.isalpha() else _SHORTEST_SECRET)


def _forms_of(values: Iterable[str]) -> list[bytes]:
    trimmed = {value.strip() for value in values} - {""}
    return [os.fsencode(form) for value in trimmed for form in usual_spellings(value)]
