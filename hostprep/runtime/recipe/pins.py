"""What a run's first launch finds and every later one keeps: hub commits, and a chat template's date."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError
from transformers.utils import CONFIG_NAME, cached_file

from hostprep.errors import RefusalError
from hostprep.protocol.recipe_settings import DataSettings, RecipeSettings, is_file_name
from hostprep.runtime.checkpoints.folder import Ranks
from hostprep.runtime.recipe.chat import Chat
from hostprep.runtime.recipe.continuity import EarlierLaunches
from hostprep.runtime.recipe.data_sets import builder_for, in_cache
from hostprep.runtime.reporter import this_rank

_DATE = "date in the chat template"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_ID = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*(?:/[\w.-]+)?)")


def with_pinned_commits(
    settings: RecipeSettings, earlier: EarlierLaunches, ranks: Ranks
) -> tuple[RecipeSettings, dict[str, str]]:
    """Every rank calls it. The first alone asks the hub, whose answer may change at any moment."""
    recorded, data = {}, settings.data

    def pin(key: str, name: str, revision: str | None, resolve: Callable[[], str]) -> str | None:
        if not _is_on_hub(name):
            return revision
        # What was asked for is part of the entry's name, so that another revision finds no pin.
        entry = f"commit of {name}" + (f" at {revision}" if revision else "")
        entry += " (data)" if key == "recipe.data.revision" else ""
        commit = revision if _COMMIT.fullmatch(revision or "") else earlier.recorded(entry)
        commit = commit or ranks.gather(resolve() if ranks.rank == 0 else "")[0]
        if not _COMMIT.fullmatch(commit):
            return revision
        recorded.update({key: commit, entry: commit})
        this_rank().say(f"{name} is pinned at commit {commit}")
        return commit

    # Checkpoints without a record name no commit. They were trained on the one in the cache.
    is_cached = earlier.has_unrecorded
    of_model = pin(
        "recipe.revision", settings.model, settings.revision, lambda: _model_commit(settings, is_cached)
    )
    if not is_file_name(data.path[0]):
        of_data = pin(
            "recipe.data.revision", data.path[0], data.revision, lambda: _data_commit(data, is_cached)
        )
        data = replace(data, revision=of_data)
    return replace(settings, revision=of_model, data=data), recorded


def with_pinned_date(chat: Chat, earlier: EarlierLaunches, ranks: Ranks) -> tuple[Chat, dict[str, str]]:
    """Or a restart after midnight would find other tokens in every row."""
    if not chat.tells_the_date:
        return chat, {}
    day = earlier.recorded(_DATE) or ranks.gather(date.today().isoformat())[0]
    return chat.on(day), {_DATE: day}


def _is_on_hub(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not os.path.isdir(name)


def _model_commit(settings: RecipeSettings, prefer_cache: bool) -> str:
    def commit(**more: bool) -> str:
        path = cached_file(settings.model, CONFIG_NAME, revision=settings.revision, **more)
        return Path(path).parent.name if path else ""

    if prefer_cache:
        with contextlib.suppress(OSError):
            return commit(local_files_only=True)
    return commit()


def _data_commit(data: DataSettings, prefer_cache: bool) -> str:
    name = data.path[0].removeprefix("hf://datasets/")
    if data.revision:
        try:
            resolved = huggingface_hub.resolve_revision(name, repo_type="dataset", revision=data.revision)
            return str(resolved.resolved)
        except RevisionNotFoundError:
            raise RefusalError(f"recipe.data.revision: {name} has no revision {data.revision!r}") from None
    if prefer_cache and not data.streaming:
        with contextlib.suppress(OSError, ValueError):
            return str(in_cache(name, data.subset).hash)
    # Offline, this is the commit that has been prepared, which need not be the last that was heard of.
    return str(builder_for(data.path[0], data).hash)
