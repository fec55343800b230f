"""What a run's checkpoints are of. The run's record has it, and for the controller a file beside them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from hostprep.atomic import replace_file
from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import RecipeSettings

VERSION = 1
FILE_NAME = "hostprep-recipe.json"

# These decide which tensors a checkpoint holds and how it stores them.
FIXED = _METHOD, _ADAPTER, _LAYOUT = "recipe.method", "recipe.lora", "checkpoint layout"


@dataclass(frozen=True)
class RecipeRecord:
    model: str
    method: str
    adapter: str
    layout: str

    @classmethod
    def of(cls, settings: RecipeSettings) -> RecipeRecord:
        lora = settings.lora
        layers = ", ".join(sorted(lora.targets)) or "the usual layers"
        adapter = f"rank {lora.rank} and alpha {lora.scale:g} on {layers}"
        model = f"{settings.model} at {settings.revision}" if settings.revision else settings.model
        return cls(model, settings.method, "" if settings.method == "full" else adapter, settings.layout)

    @classmethod
    def loads(cls, text: str | bytes, source: str) -> RecipeRecord | None:
        """None if it is damaged, which must not keep sound checkpoints from being resumed."""
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) > VERSION:
                problem = f"{source} is of version {version}, from a later hostprep."
                raise RefusalError(f"{problem} Upgrade this one.")
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    @classmethod
    def read(cls, folder: Path) -> RecipeRecord | None:
        path = folder / FILE_NAME
        return cls.loads(path.read_bytes(), str(path)) if path.exists() else None

    def write(self, folder: Path) -> None:
        replace_file(folder / FILE_NAME, json.dumps({"version": VERSION, **asdict(self)}, indent=2).encode())

    def settings(self) -> dict[str, str]:
        found = {"recipe.model": self.model, _METHOD: self.method, _LAYOUT: self.layout}
        return found | ({_ADAPTER: self.adapter} if self.adapter else {})
