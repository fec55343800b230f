"""The imports that a standby may do ahead: those that a program begins with, before it changes anything.

They run in the program's order, so they find what they would find in a cold launch. The program's own modules
are read and never run, and the same goes for a library that is not known to import without side effects.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import sysconfig
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder

from hostprep.runtime.standby import statements

_RUNTIME = __name__.partition(".")[0]
LIBRARIES = frozenset(
    """accelerate albumentations click cv2 datasets deepspeed diffusers einops evaluate fire fsspec h5py
    hostprep_loop huggingface_hub hydra jinja2 jsonargparse lightning lightning_fabric matplotlib numpy
    omegaconf packaging pandas peft PIL psutil pyarrow pydantic pytorch_lightning regex requests rich
    safetensors scipy sentence_transformers sentencepiece sklearn tensorboard tiktoken timm tokenizers torch
    torchaudio torchmetrics torchvision tqdm transformers trl typer typing_extensions tyro wandb
    yaml""".split()  # noqa: SIM905
)
# It checks for its packages before it imports them.
_RECIPE = ["import datasets", "import transformers", f"import {_RUNTIME}.recipe.fine_tuning"]


@dataclass
class Plan:
    imports: list[str] = field(default_factory=list)  # as statements
    end: str = ""  # the file and line of the code that must run before any further import


class _EndError(Exception):
    pass


def plan_for(target: str, is_module: bool) -> Plan:
    """With `sys.path` as the program will have it."""
    if is_module and target == f"{_RUNTIME}.recipe":
        return Plan(list(_RECIPE))
    reader = _Reader()
    try:
        reader.read_module_as_main(target) if is_module else reader.read(target, package="", is_main=True)
    except _EndError as end:
        reader.plan.end = str(end)
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        reader.plan.end = f"code that cannot be read ({error})"
    return reader.plan


def is_own_folder(path: str) -> bool:
    """As opposed to one that Python, pip or hostprep has filled."""
    path = os.path.abspath(path)
    is_standard = path.startswith(sysconfig.get_path("stdlib")) or path.endswith(".zip")
    return not (is_standard or "-packages/" in f"{path}/" or os.path.isdir(os.path.join(path, _RUNTIME)))


class _Reader:
    def __init__(self) -> None:
        self.plan = Plan()
        self._read: set[str] = set()
        self._own_names: set[str] = set()

    def read_module_as_main(self, name: str) -> None:
        parent = name.rpartition(".")[0]
        if parent:
            self._import(parent, [], f"import {parent}")
        spec = _find(name)
        if spec and spec.submodule_search_locations is not None:
            self._import(name, [], f"import {name}")
            parent, spec = name, _find(f"{name}.__main__")
        if not (spec and spec.origin):
            raise ImportError(f"there is no module {name}")
        self.read(spec.origin, parent, is_main=True)

    def read(self, path: str, package: str, is_main: bool = False) -> None:
        with open(path, "rb") as file:
            tree = ast.parse(file.read(), path)
        for statement in tree.body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(
                        alias.name,
                        [],
                        f"import {alias.name}",
                        [(alias.asname or alias.name).partition(".")[0]],
                    )
            elif isinstance(statement, ast.ImportFrom):
                name = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                names, bound = (
                    [each.name for each in statement.names],
                    [each.asname or each.name for each in statement.names],
                )
                self._import(name, names, f"from {name} import {', '.join(names)}", bound)
            elif not (
                statements.is_never_run(statement, is_main) or statements.is_inert(statement, self._own_names)
            ):
                raise _EndError(f"line {statement.lineno} of {os.path.basename(path)}")
            self._own_names.update(statements.defined_by(statement))

    def _import(self, name: str, names: list[str], statement: str, bound: list[str] | None = None) -> None:
        parts = name.split(".")
        if _is_known(parts[0]):
            self.plan.imports.append(statement)
            return
        for count in range(1, len(parts) + 1):
            if not self._read_module(".".join(parts[:count])):
                raise ImportError(f"there is no module {name}")
        for each in names:
            self._read_module(f"{name}.{each}")
        self._own_names.update(bound or ())

    def _read_module(self, name: str) -> bool:
        if (spec := _find(name)) and name not in self._read:
            self._read.add(name)
            if spec.origin and not spec.origin.endswith(".py"):
                raise _EndError(f"the import of {name}")
            if spec.origin:
                self.read(spec.origin, spec.parent or "")
        return spec is not None


def _is_known(name: str) -> bool:
    if (spec := importlib.util.find_spec(name)) is None or spec.origin is None:
        return False
    if not spec.has_location or (
        spec.origin.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in spec.origin
    ):
        return True
    return name in LIBRARIES and not is_own_folder(os.path.dirname(spec.origin))


def _find(name: str) -> ModuleSpec | None:
    """Without importing its parents."""
    parent, _, own = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    folders = (spec := _find(parent)) and spec.submodule_search_locations
    # By its last part, since the path of a namespace package would look for its parent in sys.modules.
    if found := PathFinder.find_spec(own, list(folders)) if folders else None:
        found.name = name
    return found
