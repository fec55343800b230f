"""Everything that hostprep asks of rclone, with the oldest, the installed and a recent release."""

import os
import ssl
import subprocess

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.runtime.checkpoints.rclone_settings import RcloneSettings
from hostprep.runtime.checkpoints.remotes import remote_at
from tests.stand_ins.buckets import KEYS, NO_CLOUD, S3Server, UniformGcsBucket, objects_only
from tests.stand_ins.rclones import rclone

pytestmark = [pytest.mark.full, pytest.mark.rclone]

NAMES = [
    "model.bin",
    "deep/er/a b.json",
    "empty",
    "#not a comment",
    "-x",
    "é*[1].txt",
    "two\nlines",
    "a\uff1ab\uff0fc",
]
every_release = pytest.mark.parametrize("release", ["oldest", "installed", "newest"])


@pytest.fixture
def env(release):
    return {"PATH": str(rclone(release).parent), "HOME": "/nonexistent"} | KEYS | NO_CLOUD


@pytest.fixture
def server(tmp_path):
    with S3Server(tmp_path / "s3") as server:
        yield server


@pytest.fixture
def source(tmp_path):
    for name in NAMES:
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("" if name == "empty" else name)
    (tmp_path / "source/dangling").symlink_to("nowhere")
    return tmp_path / "source"


def go_through_every_call(remote, source):
    assert (remote.folders(""), remote.read("one/model.bin")) == ([], None)
    assert remote.differing(source, NAMES, "one") == NAMES
    remote.upload(source, NAMES, "one")
    assert (remote.folders(""), remote.read("one/model.bin")) == (["one"], b"model.bin")
    assert (remote.differing(source, [*NAMES, "gone"], "one"), remote.read("one/gone")) == (["gone"], None)

    before = (source / "model.bin").stat()
    (source / "model.bin").write_text("MODEL.BIN")
    os.utime(source / "model.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert remote.differing(source, NAMES, "one") == ["model.bin"]
    remote.upload(source, ["model.bin"], "one")

    remote.move("one", "_set_aside/two")
    remote.download("_set_aside/two", [*NAMES, "gone"], back := source.with_name("back"))
    assert [(back / name).read_bytes() for name in NAMES] == [(source / name).read_bytes() for name in NAMES]
    assert remote.read("one/model.bin") is None
    remote.delete("_set_aside/two")
    assert remote.read("_set_aside/two/model.bin") is None


@every_release
def test_s3_with_a_key_that_may_neither_make_nor_list_buckets(env, server, source):
    users = {"RCLONE_PROGRESS": "true", "AWS_CA_BUNDLE": ssl.get_default_verify_paths().cafile}
    with objects_only(server) as address:
        env |= server.env | users | {"RCLONE_S3_ENDPOINT": address}
        go_through_every_call(remote_at("s3://bucket/runs", "demo", env), source)
        checking = remote_at("s3://bucket/runs", "demo", env | {"RCLONE_S3_NO_CHECK_BUCKET": "false"})
        with pytest.raises(OSError, match="AccessDenied"):
            checking.upload(source, ["model.bin"], "one")


@every_release
def test_a_missing_bucket_is_made_by_a_key_that_may(env, server, source):
    remote_at("s3://another", "demo", env | server.env).upload(source, ["model.bin"], "one")
    assert (server.folder / "another/demo/one/model.bin").read_text() == "model.bin"


@every_release
def test_a_wrong_key_or_a_dead_server_is_not_taken_for_an_empty_bucket(env, server, source):
    wrong = remote_at("s3://bucket", "demo", env | server.env | {"AWS_SECRET_ACCESS_KEY": "another"})
    dead = remote_at("s3://bucket", "demo", env | server.env | {"RCLONE_S3_ENDPOINT": "http://127.0.0.1:1"})
    for remote in (wrong, dead):
        with pytest.raises(OSError, match="rclone lsf failed"):
            remote.folders("")
        with pytest.raises(OSError, match="rclone cat failed"):
            remote.read("one/model.bin")
        assert remote.differing(source, ["model.bin"], "one") == ["model.bin"]


@every_release
def test_remotes_of_the_users_own(env, server, source, tmp_path):
    key, secret = (env.pop(name) for name in KEYS)
    (settings := tmp_path / "rclone.conf").write_text(
        f"[mine]\ntype = s3\nprovider = Other\nendpoint = {server.env['RCLONE_S3_ENDPOINT']}\n"
        f"access_key_id = {key}\nsecret_access_key = {secret}\n"
        f"[disk]\ntype = local\n[near]\ntype = alias\nremote = disk:{tmp_path}/near\n"
    )
    env["RCLONE_CONFIG"] = str(settings)
    remote_at("mine:bucket", "demo", env).upload(source, ["model.bin"], "one")
    assert (server.folder / "bucket/demo/one/model.bin").exists()
    assert RcloneSettings.of("mine:bucket", env).folder is None
    assert RcloneSettings.of("near:runs", env).folder == f"{tmp_path}/near/runs"
    go_through_every_call(remote_at("near:runs", "demo", env), source)


# The oldest cannot be given another address than Google's.
@pytest.mark.parametrize("release", ["installed", "newest"])
@pytest.mark.parametrize("copy_to", ["gs://bucket/runs", "mine:bucket/runs"])
def test_gcs_with_uniform_access(env, source, copy_to):
    with (bucket := UniformGcsBucket()).serving() as served:
        env |= served | {"RCLONE_CONFIG_MINE_TYPE": "google cloud storage"}
        go_through_every_call(remote_at(copy_to, "demo", env), source)
        with pytest.raises(OSError, match=bucket.REFUSAL):
            remote_at(copy_to, "demo", env | {"RCLONE_GCS_OBJECT_ACL": "private"}).upload(
                source, NAMES, "one"
            )


@every_release
def test_each_release_has_the_option_for_uniform_access(env):
    assert RcloneSettings.of("gs://bucket", env).env["RCLONE_GCS_BUCKET_POLICY_ONLY"] == "true"
    assert b"RCLONE_GCS_BUCKET_POLICY_ONLY" in subprocess.check_output(
        ["rclone", "help", "backend", "gcs"], env=env
    )


@every_release
def test_a_remote_without_times_or_checksums_still_gets_a_file_of_the_same_size(env, source, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    env |= {"RCLONE_CONFIG_DAV_TYPE": "webdav", "RCLONE_CONFIG_DAV_URL": f"http://{address}"}
    (tmp_path / "dav").mkdir()
    command = [rclone("installed"), "serve", "webdav", f"--addr={address}", tmp_path / "dav"]
    with subprocess.Popen(command, env=NO_CLOUD, stderr=subprocess.PIPE) as dav:
        try:
            assert any(b"started" in line for line in dav.stderr)
            remote = remote_at("dav:runs", "demo", env)
            assert remote.differing(source, ["model.bin"], "one") == ["model.bin"]
            for text in ("first", "other"):
                (source / "model.bin").write_text(text)
                remote.upload(source, ["model.bin"], "one")
                assert remote.differing(source, ["model.bin"], "one") == []
                assert remote.read("one/model.bin") == text.encode()
        finally:
            dav.kill()
