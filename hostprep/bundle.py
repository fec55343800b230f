"""The node's program: one zipapp, the same bytes for the same code."""

import hashlib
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
def _members() -> dict[str, bytes]:
    members = {name: content for name, content in node_files().items() if "/supervisor/ray/" not in name}
    return dict(sorted((members | {"__main__.py": _MAIN}).items()))


@cache
def node_digest() -> str:
    """Tells a node which program is meant, without the cost of packing it."""
    digest = hashlib.sha256()
    for name, content in _members().items():
        digest.update(b"%s %d\n%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:32]


def node_loader() -> str:
    return _members()["hostprep/node/loader.py"].decode()


@cache
def node_program() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in _members().items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
