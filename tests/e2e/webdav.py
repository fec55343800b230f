"""A `copy_to` that all lab nodes reach."""

import pytest

from tests.lab import images

COPY = """
checkpoints: {copy_to: 'bucket:runs'}
env: {RCLONE_CONFIG_BUCKET_TYPE: webdav, RCLONE_CONFIG_BUCKET_URL: 'http://%s:8080'}
"""


@pytest.fixture
def webdav(lab, tmp_path_factory):
    """A stand-in for a bucket: the real rclone, serving a folder on the controller."""
    folder = tmp_path_factory.mktemp("bucket")
    with lab.popen(
        ["rclone", "serve", "webdav", f"--addr={lab.controller_address}:8080", "-q", folder]
    ) as server:
        yield folder
        server.terminate()


def new_node(lab, name, **options):
    archive = images.repository("bookworm", "rclone", "rclone")
    node = lab.container(name, preinstalled=True, training=True, binds={archive: "/srv/more"}, **options)
    node.run("echo 'deb [trusted=yes] file:/srv/more ./' >> /etc/apt/sources.list")
    return node
