"""What a push makes of the links in its source."""

import pytest

from hostprep.errors import InputError
from hostprep.fleet.push_source import Source


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    for folder in ("set/a", "outside/deep"):
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path / "set"


def test_a_folder_outside_counts_as_the_sources_own_and_other_links_stay_links(source):
    for name, target in {"a/far": "../../outside", "near": "a", "loop": ".", "dead": "nothing"}.items():
        (source / name).symlink_to(target)
    assert Source.at(str(source), False).folders == [".", "a", "a/far", "a/far/deep"]


@pytest.mark.parametrize(
    ("target", "said"),
    [("../..", "holds the link itself"), ("/", "holds the"), ("/no/such", "does not exist")],
)
def test_a_link_that_cannot_be_copied_is_named(source, target, said):
    (source / "a/link").symlink_to(target)
    with pytest.raises(InputError, match=f"a/link is a link to .*{said}"):
        Source.at(str(source), False)
