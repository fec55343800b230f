import os
import threading
from concurrent.futures import ThreadPoolExecutor

from hostprep.node.system import files
from hostprep.node.system.machine import Machine


def test_hosts_that_share_a_file_system_can_make_one_folder_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    access, together = files.Permissions(0o750, os.getuid(), os.getgid()), threading.Barrier(4)
    names = [f"runs-{number}" for number in range(200)]

    def make(name):
        together.wait(60)
        files.write_folder(Machine(tmp_path), f"/{name}", access)

    with ThreadPoolExecutor(4) as hosts:
        list(hosts.map(make, [name for name in names for _ in range(4)]))
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == dict.fromkeys(
        names, 0o750
    )
