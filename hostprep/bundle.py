"""The node's program: one zipapp, the same bytes for the same code."""

import importlib.util
import io
import zipfile
from functools import cache
from pathlib import Path

import hostprep

_PACKAGE = Path(hostprep.__file__).parent
_TRAVELS = (
    *("__init__.py", "atomic.py", "errors.py", "wording.py"),
    *("node/**/*.py", "protocol/*.py", "runtime/**/*.py"),
)
_MAIN = b"from hostprep.node.main import main\nmain()\n"


def node_files() -> dict[str, bytes]:
    sources = {
        f"hostprep/{path.relative_to(_PACKAGE)}": path for glob in _TRAVELS for path in _PACKAGE.glob(glob)
    }
    binding = importlib.util.find_spec("pynvml")
    assert binding is not None
    assert binding.origin is not None
    return {name: path.read_bytes() for name, path in (sources | {"pynvml.py": Path(binding.origin)}).items()}


@cache
def node_program() -> bytes:
    members = {name: content for name, content in node_files().items() if "/supervisor/ray/" not in name}
    members["__main__.py"] = _MAIN
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
