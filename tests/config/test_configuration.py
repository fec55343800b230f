"""hostprep.yaml as people write it."""

import pytest

from hostprep.config.loading import load_settings
from hostprep.errors import InputError
from tests.stand_ins.machine import configuration

TEXT = "training:\n  env: {NOTE: café}\nkernel:\n  thp: never\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "  \n\n"])
def test_every_way_of_saving_gives_the_same(tmp_path, encoding, line_end):
    (tmp_path / "c.yaml").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    config = load_settings(tmp_path / "c.yaml").config
    assert (config.training.env, config.kernel.thp) == ({"NOTE": "café"}, "never")


def test_latin_1_is_refused_by_line(tmp_path):
    (tmp_path / "c.yaml").write_bytes(TEXT.encode("latin-1"))
    with pytest.raises(InputError, match=r"c\.yaml:2: this is not UTF-8"):
        load_settings(tmp_path / "c.yaml")


@pytest.mark.parametrize("typed", ["3.10", "2e-4", "off", "no", "0644", "1_000", "12:30", "2026-01-01"])
def test_a_value_stays_as_it_was_typed(typed):
    assert configuration(f"training:\n  env:\n    A: {typed}").training.env == {"A": typed}


@pytest.mark.parametrize(("typed", "size"), [("2MiB", 2**21), ("4 M", 2**22), ("512k", 2**19), ("off", None)])
def test_sizes(typed, size):
    assert configuration(f"storage: {{read_ahead: {typed}}}").storage.read_ahead == size


@pytest.mark.parametrize(("typed", "seconds"), [("90", 90), ("1.5m", 90), ("2 hours", 7200)])
def test_durations(typed, seconds):
    assert configuration(f"access: {{confirm_within: {typed}}}").access.confirm_within == seconds


@pytest.mark.parametrize(("typed", "enabled"), [("false", False), ("no", False), ("null", False), ("", True)])
def test_a_section_is_switched_off_only_on_purpose(typed, enabled):
    assert configuration(f"access: {typed}").access.enabled is enabled


def test_openings_have_one_spelling():
    allow = configuration(
        "access: {firewall: {allow: [80, 1-2/UDP, all from 10.1.2.3/8]}}"
    ).access.firewall.allow
    assert allow == ["80/tcp", "1:2/udp", "all from 10.0.0.0/8"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("kernel: {}\nkernel: {}", ":2: 'kernel' is already set on line 1"),
        ("thp: never", "It belongs at kernel.thp"),
        ("kernel:\n\tthp: never", ":2: this is not valid YAML"),
        ("kernel: {sysctl: {vm.swappiness: yes}}", "the kernel takes 1 or 0"),
        ("kernel: {sysctl: {../../etc/passwd: 1}}", "not a sysctl's full name"),
        ('kernel: {sysctl: {vm.a: "1\\nvm.b = 2"}}', "not a single line"),
        ("storage: {read_ahead: 2048}", "write it with a unit"),
        ("storage: {mounts: {data: noatime}}", "not an absolute path"),
        ("training: {user: root}", "must not be root"),
        ("training: {user: 'a; reboot'}", "not a user name"),
        ("packages: {install: [openssh-server-]}", "not a Debian package's name"),
        ("access: {firewall: {allow: [70000]}}", "ports go from 1 to 65535"),
        ("access: {ssh: {options: {Port: 2222}}}", "would move sshd"),
        ("network: {cluster_cidr: 10.0.0/24}", "not an address or a network"),
        ("training: {user: !vault x}", "Vaulted values belong"),
        ("hosts:\xa0gpu\nkernel: {}", "Line 1 has a no-break space"),
        ("driver: {branch: 58}", "greater than or equal to 100"),
        ("packages: {proxy: 'http://me:hush@proxy'}", "could read its password"),
        ("catalog: {repositories: {cuda: {url: 'http://a b'}}}", "is not a URL"),
        ("catalog: {repositories: {cdua: {url: 'http://a'}}}", "Did you mean 'cuda'?"),
        ("catalog: {packages: {rocm: 'rocm-{versoin}'}}", "{versoin} is not one of"),
        ("catalog: {packages: {hwe: null}}", "at least one item"),
        ("- kernel", ":1: expected keys and values"),
        pytest.param("a: " + "[" * 2000 + "]" * 2000, "nested more than", marks=pytest.mark.slow),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "100000 values",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(text, said):
    with pytest.raises(InputError) as refusal:
        configuration(text)
    assert refusal.value.message.startswith("hostprep.yaml")
    assert said in f"{refusal.value.message} {refusal.value.remedy}"


def test_inventory_variables_are_merged_over_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("kernel: {thp: never, sysctl: {vm.a: 1, vm.b: 2}}\naccess: false")
    variables = {
        "hostprep_kernel": {"sysctl": {"vm.a": 5, "vm.c": None}},
        "hostprep_storage": "{trim: no}",
        "hostprep_access": {"confirm_within": 30},
    }
    config = load_settings(tmp_path / "c.yaml").for_host(variables, str)
    assert (config.kernel.thp, config.kernel.sysctl) == ("never", {"vm.a": "5", "vm.b": "2", "vm.c": None})
    assert (config.storage.trim, config.access.enabled) == (False, False)


def test_the_file_here_outranks_the_one_beside_the_inventory(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_settings(None, ["site/hosts.ini"]).path is None
    for path in ("site/hostprep.yaml", "hostprep.yaml"):
        (tmp_path / path).touch()
        assert str(load_settings(None, ["site/hosts.ini"]).path) == path
