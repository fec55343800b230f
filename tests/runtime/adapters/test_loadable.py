"""Loads that older releases of transformers and accelerate ask of torch, and that it would refuse."""

import pickle

import pytest

pytestmark = pytest.mark.training


def test_numpys_random_state_loads_onto_a_numbered_cpu_and_only_inside(tmp_path):
    import numpy
    import torch

    from hostprep.runtime.adapters.accelerate.loadable import loadable_state

    words = numpy.random.RandomState(1).get_state()[1]
    torch.save({"numpy": words, "cpu": torch.ones(2)}, path := tmp_path / "rng_state.pth")
    with loadable_state():
        loaded = torch.load(path, map_location=torch.device("cpu:0"), weights_only=True)
    assert (loaded["numpy"].tolist(), loaded["cpu"].tolist()) == (words.tolist(), [1, 1])
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
