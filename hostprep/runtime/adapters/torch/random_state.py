"""The state of random number generators, as JSON."""

import random
from typing import Any

import numpy
import torch

from hostprep.runtime.run.record import SCRIPT_SEED


def of_process() -> dict[str, Any]:
    """The generators that code draws from when it has none of its own."""
    return {"torch": torch.default_generator, "python": random, "numpy": numpy.random}


def seed_setting() -> dict[str, str]:
    """For the run's record. Without a seed, torch draws one of 64 bits."""
    return {SCRIPT_SEED: str(seed)} if (seed := torch.initial_seed()) < 2**32 else {}


def generators_among(values: dict[str, Any]) -> dict[str, Any]:
    kinds = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
    return {name: value for name, value in values.items() if type(value) in kinds}


def capture(generators: dict[str, Any]) -> dict[str, Any]:
    return {name: [_kind(each), _state(each)] for name, each in generators.items()}


def restore(generators: dict[str, Any], captured: dict[str, Any]) -> None:
    for name, (kind, state) in captured.items():
        if name in generators and _kind(generators[name]) == kind:
            _set_state(generators[name], state)


def _kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, numpy.random.Generator):
        return f"numpy {type(generator.bit_generator).__name__}"
    return "python" if hasattr(generator, "getstate") else "numpy"


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, numpy.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _without_arrays(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gaussian = state
        generator.setstate((version, tuple(words), gaussian))
    else:
        generator.set_state(state)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
