"""Does a plan's imports, and afterwards tells whether a cold launch would still get the same."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import NoReturn

from hostprep.runtime.adapters.patching import overridden
from hostprep.runtime.standby.plan import is_own_folder

# CUDA and ROCm open these as they start. NVML does not.
_GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd")


class Preload:
    def __init__(self, give_up: Callable[[int], NoReturn]) -> None:
        """`give_up` gets the number of imports that did no harm. A library could catch an exception."""
        self._give_up = give_up
        self._done = 0
        self._own_folders = list(filter(is_own_folder, sys.path))
        self._looked_up: dict[str, bool] = {}  # whether one of the job's own folders has that name
        self._cuda_guard = contextlib.ExitStack()
        self._guards_cuda = self._owes_cuda_start = False
        self._times: dict[str, int | None] = {}

    def run(self, imports: list[str]) -> None:
        self._times = {folder: _time_of(folder) for folder in sys.path if "-packages" in folder}
        sys.meta_path.insert(0, self)
        with self._cuda_guard:
            for statement in imports:
                try:
                    exec(statement, {"__name__": "__main__"})
                except BaseException:
                    self._give_up(self._done)
                if _holds_a_gpu():
                    self._give_up(self._done)
                self._done += 1
        sys.meta_path.remove(self)
        files = (
            vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)
        )
        self._times |= {file: _time_of(file) for file in files if isinstance(file, str)}

    def what_has_changed(self) -> str | None:
        for path, then in self._times.items():
            if _time_of(path) != then:
                return path
        names = {name.partition(".")[0] for folder in self._own_folders for name in _names_in(folder)}
        return next(
            (
                name
                for name, was in self._looked_up.items()
                if was != (name in names and bool(self._own(name)))
            ),
            None,
        )

    def catch_up(self) -> None:
        """With what the imports would have done to CUDA: it reads the visible devices once, as it starts."""
        if self._owes_cuda_start:
            sys.modules["torch"]._C._cuda_getDeviceCount()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._guard_cuda()
        if path is None:
            own = self._own(name)
            self._looked_up[name] = bool(own)
            if own == "module":  # the job's own code must run only once it is launched
                self._give_up(self._done)

    def _own(self, name: str) -> str:
        spec = PathFinder.find_spec(name, self._own_folders) if self._own_folders else None
        return "" if spec is None else "module" if spec.origin else "folder"

    def _guard_cuda(self) -> None:
        cuda, binding = sys.modules.get("torch.cuda"), sys.modules.get("torch._C")
        if self._guards_cuda or not (hasattr(cuda, "_nvml_based_avail") and hasattr(binding, "_cuda_init")):
            return
        self._guards_cuda, uses_nvml = True, vars(cuda)["_nvml_based_avail"]

        def count_through_nvml() -> bool:
            self._owes_cuda_start |= not uses_nvml()
            return True

        self._cuda_guard.enter_context(overridden(cuda, _nvml_based_avail=count_through_nvml))
        self._cuda_guard.enter_context(overridden(binding, _cuda_init=lambda: self._give_up(self._done)))


def _time_of(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return None


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _holds_a_gpu() -> bool:
    return any(
        os.path.realpath(f"/proc/self/fd/{each}") in _GPU_FILES for each in os.listdir("/proc/self/fd")
    )
