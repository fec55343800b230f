"""A staged file must have the very bytes of a blocking save, whatever happens to the tensors meanwhile."""

import collections
import mmap
import pickle

import pytest
import torch
from safetensors.torch import save_file

from hostprep.runtime.adapters.torch.staging import stage_archive, stage_tensors
from hostprep.runtime.background import buffers
from hostprep.runtime.run.weights import _extremes

pytestmark = pytest.mark.training


class Writes:
    def buffer(self, size):
        return mmap.mmap(-1, size)


def large(dtype=torch.float32):
    return torch.randn(300, 300, generator=torch.Generator().manual_seed(0)).to(dtype)


def views():
    flat = large()
    return {
        "whole": flat,
        "again": flat,
        "row": flat[7],
        "transposed": flat.t(),
        "every other": flat[::2, 1::3],
    }


def adam():
    optimizer = torch.optim.AdamW(torch.nn.Linear(200, 200).parameters())
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    return optimizer.state_dict()


DTYPES = (torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.bool, torch.float8_e4m3fn)
OBJECTS = {
    "views": views,
    "adam": adam,
    "dtypes": lambda: {str(dtype): large(dtype) for dtype in (*DTYPES, torch.complex64)},
    "odd ones": lambda: [
        large(),
        torch.empty(0, 3),
        torch.tensor(2),
        torch.nn.Parameter(large()),
        b"x",
        None,
    ],
    "sparse": lambda: collections.OrderedDict(a=large().relu().to_sparse()),
    "a module": lambda: torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(3)),
}


def tensors_in(value):
    if isinstance(value, torch.nn.Module):
        return list(value.parameters())
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if torch.is_tensor(value) else [found for part in parts for found in tensors_in(part)]


@pytest.mark.parametrize("name", OBJECTS)
def test_an_archive_has_the_bytes_of_torchs_own(tmp_path, name):
    saved, path = OBJECTS[name](), tmp_path / "state.pt"
    torch.save(saved, path)
    expected, staged = path.read_bytes(), stage_archive(Writes(), saved)
    for tensor in tensors_in(saved):
        (tensor._values() if tensor.is_sparse else tensor.data).zero_()
    staged.write(str(path))
    assert path.read_bytes() == expected


def test_a_staged_archive_can_be_read_before_it_is_written():
    saved = adam()
    torch.testing.assert_close(stage_archive(Writes(), saved).load()["state"], saved["state"], rtol=0, atol=0)


def test_tensors_have_the_bytes_of_safetensors_own(tmp_path):
    flat = large()
    saved = {str(dtype): large(dtype) for dtype in DTYPES} | {
        "a": flat[:9],
        "b": flat[9:],
        "one": torch.tensor(1.5),
    }
    save_file(saved, tmp_path / "expected", {"format": "pt"})
    _, staged = stage_tensors(Writes(), saved)
    for tensor in saved.values():
        tensor.zero_()
    save_file(staged, tmp_path / "staged", {"format": "pt"})
    assert (tmp_path / "staged").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (lambda: [large(), lambda: "cannot be pickled"], {}),
        (lambda: [(flat := large()), flat.view(torch.int32)], {}),
        (lambda: torch.ones(10), {}),
        (large, {"_use_new_zipfile_serialization": False}),
        (large, {"pickle_module": pickle}),
    ],
)
def test_any_other_archive_is_left_to_torch(saved, options):
    assert stage_archive(Writes(), saved(), **options) is None


@pytest.mark.parametrize(
    "saved", [views, lambda: {"a": large().t()}, lambda: {"a": large(), "b": 3}, OBJECTS["sparse"]]
)
def test_tensors_that_safetensors_refuses_are_left_to_it(saved):
    assert stage_tensors(Writes(), saved()) is None


def test_buffers_are_reused_and_go_once_no_save_needs_them(monkeypatch):
    monkeypatch.setattr(buffers.host_memory, "spare_bytes", lambda: 2**20)
    pool = buffers.Buffers()
    pool.give_back(first := pool.take(100_000))
    pool.begin_save()
    assert (pool.take(100_000), pool.take(2**21), pool.size) == (first, None, len(first))
    pool.give_back(first)
    for _ in range(3):
        pool.begin_save()
    assert pool.size == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 60_000.0])
def test_the_extremes_of_a_weight_show_whether_it_is_finite(dtype, value):
    for place in (0, 4321, -1):
        weight = large(dtype)
        weight.view(-1)[place] = value
        assert bool(_extremes(weight).isfinite().all()) == (value == 60_000)
