"""The folder that a playbook works from. With the playbooks copied in, it is a saved plan."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from hostprep.assets import PLAYBOOKS
from hostprep.bundle import node_program
from hostprep.errors import InputError


def host_file(folder: Path, host: str) -> Path:
    return folder / "hosts" / f"{quote(host, safe='')}.json"


def write_folder(folder: Path, documents: Mapping[str, object], uploads: Mapping[str, bytes]) -> None:
    for name in ("hosts", "files"):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir(mode=0o700, parents=True)
    (folder / "node.pyz").write_bytes(node_program())
    for host, document in documents.items():
        host_file(folder, host).write_text(json.dumps(document, indent=1))
    for digest, content in uploads.items():
        (folder / "files" / digest).write_bytes(content)


def require_plan_folder(folder: Path) -> None:
    is_plan = (folder / "node.pyz").is_file() and (folder / "apply.yml").is_file()
    if folder.exists() and not is_plan and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not a saved plan", "Give --out a new or empty folder.")


def save_plan(folder: Path, host_plans: Mapping[str, object], uploads: Mapping[str, bytes]) -> None:
    not_needed = shutil.ignore_patterns("__pycache__", "ask.yml", "*inventory*", "callback_plugins")
    try:
        shutil.copytree(
            PLAYBOOKS, folder, ignore=not_needed, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        write_folder(folder, host_plans, uploads)
    except OSError as error:
        raise InputError(f"cannot save the plan in {folder}: {error.strerror or error}") from None
