"""Exit 2, the place, a suggestion, and no host is contacted."""

import json

import pytest

# Nothing listens there, so a command that got as far as the host would exit with 4.
HOSTS = "node1 ansible_host=127.0.0.1 ansible_port=1\n"
JOB = "name: demo\ncommand: [sleep, 1]\n"

CASES = {
    "mistyped key": ({"hostprep.yaml": "kernel:\n  sysctls: {}"}, "", ["hostprep.yaml:2", "'sysctl'?"]),
    "wrong type": ({"hostprep.yaml": "\nstorage: {trim: [1]}"}, "", ["hostprep.yaml:2", "true or false"]),
    "missing job": ({"hostprep.yaml": "jobs: [jb.yaml]", "job.yaml": JOB}, "", [".yaml:1", "'job.yaml'?"]),
    "missing config": ({"site.yaml": ""}, "--config sit.yaml", ["sit.yaml does not exist", "'site.yaml'?"]),
    "yml": ({"hostprep.yml": ""}, "", ["would be ignored", "Rename it"]),
    "missing inventory": ({}, "-i host.ini", ["host.ini does not exist", "'hosts.ini'?"]),
    "empty inventory": ({"hosts.ini": "[gpu]\n"}, "", ["hosts.ini lists no host"]),
    "pattern": ({"hostprep.yaml": "\nhosts: node2"}, "", ["hostprep.yaml:2", "no host", "'node1'?"]),
    "localhost": ({"hostprep.yaml": "hosts: localhost"}, "", ["matches no host"]),
    "limit": ({}, "--limit nod1", ["--limit 'nod1' matches none", "'node1'?"]),
    "topic": ({}, "--only kernal", ["no topic 'kernal'", "'kernel'?"]),
    "local too": ({}, "--local", ["exclude each other"]),
    "ini syntax": ({"hosts.ini": f"{HOSTS}[gpu\n"}, "", ["hosts.ini:2"]),
    "ini variable": ({"hosts.ini": f"{HOSTS}node2 ansible_host\n"}, "", ["hosts.ini:2", "key=value"]),
    "yaml inventory": ({"more.yml": "all:\n  hosts:\n   a: [\n"}, "-i more.yml", ["more.yml:"]),
    "group_vars": ({"group_vars/all.yml": "a: b\n c: d\n"}, "", ["all.yml:2"]),
    "variable name": (
        {"hosts.ini": f"{HOSTS}[all:vars]\nhostprep_kernal=false"},
        "",
        ["hosts.ini:3", "'hostprep_kernel'?"],
    ),
    "variable value": (
        {"host_vars/node1.yml": "\nhostprep_kernel: {thp: madvice}"},
        "",
        ["node1.yml:2", "'madvise'?"],
    ),
    "undefined": ({"host_vars/node1.yml": "hostprep_profile: '{{ nope }}'"}, "", ["node1.yml:1", "defined"]),
    "vault": (
        {"group_vars/all.yml": "$ANSIBLE_VAULT;1.1;AES256\n3132\n"},
        "",
        ["--ask-vault-pass"],
    ),
    "too few nodes": ({"hostprep.yaml": "jobs: j.yaml", "j.yaml": f"{JOB}nodes: 2"}, "", ["needs 2 nodes"]),
}


def write(folder, files):
    for name, text in ({"hosts.ini": HOSTS} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_apply_refuses(hostprep, case):
    files, flags, expected = CASES[case]
    write(hostprep.folder, files)
    said = hostprep("apply", "-i", "hosts.ini", *flags.split(), status=2).stderr
    assert all(words in said for words in expected), said


@pytest.mark.parametrize("command", ["plan", "apply", "rollback", "history", "job status"])
def test_no_command_picks_this_machine_by_itself(hostprep, command):
    assert "or --local for this machine" in hostprep(*command.split(), status=2).stderr


def test_an_error_is_also_a_json_document(hostprep):
    document = json.loads(hostprep("plan", "-i", "nowhere.ini", "--json", status=2).stdout)
    assert (document["version"], document["error"]["message"]) == (
        1,
        "the inventory nowhere.ini does not exist",
    )


def test_a_plan_is_not_saved_over_other_files(hostprep):
    write(hostprep.folder, {"mine/notes": "keep"})
    assert "not a saved plan" in hostprep("plan", "-i", "hosts.ini", "--out", "mine", status=2).stderr


@pytest.mark.slow
def test_an_unreachable_host_exits_with_4_and_names_the_log(hostprep):
    write(hostprep.folder, {})
    done = hostprep("plan", "-i", "hosts.ini", status=4)
    assert "node1 unreachable: cannot connect to 127.0.0.1 port 1" in done.stdout
    assert "ansible.log" in done.stderr
