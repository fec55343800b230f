"""Where tests keep copies. A folder under tmp_path would be on the disk that it should protect."""

import contextlib
import tempfile
from pathlib import Path


@contextlib.contextmanager
def memory_folder():
    """The one other file system that every Linux machine has. hostprep takes it with a warning."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="hostprep-test-") as folder:
        (copy := Path(folder, "copy")).mkdir()
        yield copy
