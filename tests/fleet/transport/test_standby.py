"""An ansible-playbook that was started ahead of its work behaves like one started for it."""

import psutil

from hostprep.fleet.transport.standby import keeping_one_ready


def test_a_spare_that_gets_no_work_ends_with_the_command():
    earlier = set(psutil.Process().children())  # other tests' children, some of them zombies
    with keeping_one_ready():
        (spare,) = set(psutil.Process().children()) - earlier
        assert spare.status() != psutil.STATUS_ZOMBIE
    assert not spare.is_running()


def test_what_ansible_says_as_it_is_imported_reaches_the_user(hostprep):
    (hostprep.folder / "hosts.ini").write_text("n1\n")
    (hostprep.folder / "ansible.cfg").write_text("forks = 3\n")
    assert "no section headers" in hostprep("plan", "-i", "hosts.ini", status=2).stderr
