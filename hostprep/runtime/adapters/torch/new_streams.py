"""Random numbers for ranks that resume from a checkpoint which lacks the state of some."""

from __future__ import annotations

import hashlib
import json
import random
from typing import Any

import numpy
import torch

from hostprep.runtime.adapters.torch import random_state
from hostprep.runtime.session import Session

_NO_SCRIPTS_SEED = 2**62  # so that a later stage does not record it as the script's


class NewStreams:
    """Every rank makes one, once the session has chosen its checkpoint and before anything is loaded.

    Dropout gets another stream on each rank. Any other generator that the script has seeded alike on all
    ranks stays alike, since a sampler may count on that.
    """

    def __init__(self, session: Session, device: Any) -> None:
        self._device = device
        self._seeds: dict[str, int] = {}
        if not (session.lacks_random_state and (sealed := session.stage.resumed)):
            return
        ranks = session.checkpoints.ranks
        states = random_state.capture(random_state.of_process())
        digests = ranks.gather({name: _digest(state) for name, state in states.items()})
        of_dropout = "torch" if device.type == "cpu" else "device"
        for name in {*states, of_dropout}:
            is_alike = name != of_dropout and len({each[name] for each in digests}) == 1
            self._seeds[name] = _digest([sealed.save_id, sealed.step, name, None if is_alike else ranks.rank])

    def seed(self) -> None:
        """Wherever the saved state has just been loaded. It does nothing if every rank had its own."""
        if not (seeds := self._seeds):
            return
        random.seed(seeds["python"])
        numpy.random.seed(seeds["numpy"] % 2**32)
        torch.default_generator.manual_seed(_NO_SCRIPTS_SEED + seeds["torch"])
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index or 0].manual_seed(seeds["device"])


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:7], "big")
