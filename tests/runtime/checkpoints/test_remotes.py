"""A folder as the place for copies."""

import resource

import pytest

from hostprep.protocol.manifest import FILE_NAME
from hostprep.runtime.checkpoints.remotes import remote_at


@pytest.mark.parametrize("before", [None, b"the manifest of a good copy"])
def test_an_upload_that_is_cut_short_leaves_the_file_as_it_was(tmp_path, before):
    remote, source = remote_at(str(tmp_path), "job"), tmp_path / FILE_NAME
    if before:
        source.write_bytes(before)
        remote.upload(tmp_path, [FILE_NAME], "checkpoint-4")
    source.write_bytes(b"x" * 2000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            remote.upload(tmp_path, [FILE_NAME], "checkpoint-4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert remote.read(f"checkpoint-4/{FILE_NAME}") == before
