"""Where hostprep keeps its state and its cache on the controller."""

import os
from pathlib import Path


def user_folder(xdg_variable: str, default: str) -> Path:
    return Path(os.environ.get(xdg_variable) or Path.home() / default) / "hostprep"
