import pytest

from tests.provision.plans import notes


@pytest.mark.parametrize(("word", "is_rival"), [("no", False), ("False", False), ("n", False), ("yes", True)])
def test_a_later_logind_file_is_a_rival_only_if_it_disagrees(machine, word, is_rival):
    machine.put({"/etc/systemd/logind.conf.d/99-theirs.conf": f"[Login]\nRemoveIPC={word}\n"})
    assert ("RemoveIPC" in notes(machine.plan("training.limits"), "overridden")) == is_rival
