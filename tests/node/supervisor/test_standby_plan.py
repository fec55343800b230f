import sys

import pytest

from hostprep.node.supervisor.standby import _Template
from hostprep.runtime import host_memory
from hostprep.runtime.standby.handover import parsed
from hostprep.runtime.standby.plan import plan_for

GIB = 2**30


@pytest.fixture
def imports_of(tmp_path, monkeypatch):
    def plan(source, **modules):
        for name, text in {"train": source, **modules}.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.syspath_prepend(tmp_path)
        return [each.split()[1] for each in plan_for(str(tmp_path / "train.py"), False).imports]

    return plan


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['HF_HOME'] = '/own'",
        "os.environ.setdefault('A', 'b')",
        "os.environ |= {'A': 'b'}",
        "del os.environ['A']",
        "os.getcwd = None",
        "os.chdir('..')",
        "os.sys.path.insert(0, 'vendored')",
        "def print(): os.chdir('..')\nprint()",
        "def patch(): pass\n@patch\ndef f(): pass",
        "def f(default=os.chdir('..')): pass",
        "class Settings: os.putenv('A', 'b')",
        "if os.getenv('A'): import unsloth",
        "try: import unsloth\nexcept ImportError: pass",
        "import a_library_that_is_missing",
        "import pytest",
    ],
)
def test_the_imports_after_code_that_may_change_them_are_left_to_the_script(imports_of, statement):
    found = imports_of(f"import os\n{statement}\nimport jinja2")
    assert (found[0], "jinja2" in found) == ("os", False)


@pytest.mark.parametrize(
    "statement",
    [
        "'A docstring.'",
        "BEGAN, ROOT = time.time(), Path(__file__).resolve().parent",
        "logger = logging.getLogger(__name__)",
        "print('starting', os.environ.get('RANK'), file=open('log', 'a'))",
        "@dataclass(frozen=True)\nclass Options:\n  rate: float = field()\n  def f(self): exit()",
        "if TYPE_CHECKING: import unsloth",
    ],
)
def test_code_that_only_defines_reads_or_logs_does_not_end_them(imports_of, statement):
    assert imports_of(f"import os\n{statement}\nfrom jinja2 import Template") == ["os", "jinja2"]


def test_the_scripts_own_modules_are_read_in_order_and_never_run(imports_of):
    modules = {
        "own__a": "import jinja2\nfrom . import b\nif __name__ == '__main__': exit()",
        "own__b": "import own.a, psutil",
        "settings": "import os\nos.environ['A'] = 'b'",
    }
    assert imports_of("from own import a\nimport settings\nimport rich", **modules) == [
        "jinja2",
        "psutil",
        "os",
    ]
    assert not {"own", "settings"} & sys.modules.keys()


def test_a_module_of_the_script_with_a_librarys_name_is_not_that_library(imports_of):
    assert imports_of("import tyro, jinja2", tyro="exit()") == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        (b"\xef\xbb\xbfimport os\r\n", ["os"]),
        (b"# coding: latin-1\n'\xe9'\nimport os", ["os"]),
        (b"import os\n(", []),
        (b"\xff\xfei\0", []),
    ],
)
def test_a_script_is_read_as_python_reads_it(imports_of, source, found):
    assert imports_of(source) == found


@pytest.mark.parametrize(
    "line", ["python -I a.py", "python -S a.py", "python -E a.py", "python -c pass", "bash a.py", "python"]
)
def test_no_standby_is_made_of_a_command_that_would_not_wait(line):
    assert parsed(line.split()) is None


def test_a_standby_takes_the_arguments_of_the_new_launch():
    template = _Template(
        ["torchrun", "a.py", "--from", "4"],
        {},
        ["python", "/bin/torchrun", "a.py", "--from", "4"],
        {},
        "",
        None,
    )
    assert template.argv_for(["torchrun", "a.py", "--from", "8"]) == [
        "python",
        "/bin/torchrun",
        "a.py",
        "--from",
        "8",
    ]
    assert template.argv_for(["other", "a.py"]) is None


@pytest.mark.parametrize(
    ("group", "files", "spare"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, 60),
        (
            "0::/a/b",
            {
                "a/memory.max": 20 * GIB,
                "a/memory.current": 15 * GIB,
                "a/memory.stat": f"inactive_file {2 * GIB}",
            },
            3,
        ),
        (
            "4:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 4 * GIB,
                "memory/memory.stat": "total_inactive_file 0",
            },
            -2,
        ),
    ],
)
def test_spare_memory_leaves_a_reserve_on_the_node_and_in_its_control_groups(tmp_path, group, files, spare):
    known = {
        "proc/meminfo": f"MemTotal: {100 * 2**20} kB\nMemAvailable: {80 * 2**20} kB",
        "proc/self/cgroup": group,
    }
    for name, content in (known | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (host_memory.spare_bytes(tmp_path), host_memory.is_short(tmp_path)) == (spare * GIB, spare < 0)
