"""The wheels that the GPU tests take to a machine without a network. It needs only the standard library."""

import email.message
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "gpu-wheels"
MOST_BYTES = 50_000_000
# Too large to carry, or to be tested as the machine has them.
MACHINES_OWN = ("torch", "transformers", "accelerate", "lightning", "numpy", "pandas", "pyarrow")
# The recipe runs only on the tested releases, so its tests alone get these in place of the machine's.
FOR_RECIPE = ("transformers", "accelerate", "trl", "peft", "datasets")
# Nothing that the tests do on one machine goes through Ansible.
NOT_NEEDED = ("ansible-core",)
_TOOLS = ("pytest>=8.4", "pytest-timeout>=2.3", "hypothesis")
_TARGET = [
    *("--only-binary=:all:", "--implementation=cp", "--python-version=3.12"),
    *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 36)),
    "--platform=manylinux2014_x86_64",
]


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def pinned(*names: str) -> list[str]:
    pins = {name_of(line): line for line in (ROOT / "tests/constraints.txt").read_text().splitlines()}
    return [pins[name] for name in names]


def requirements() -> list[str]:
    """Of all the tests."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = [line for line in project["dependencies"] if name_of(line) not in NOT_NEEDED]
    return [*MACHINES_OWN, *own, *_TOOLS, *pinned("deepspeed")]


def metadata_of(wheel: Path) -> email.message.Message:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return email.message_from_bytes(archive.read(name))


def _needs_of(wheels: Iterable[Path]) -> Iterator[str]:
    for wheel in wheels:
        yield from (
            line for line in metadata_of(wheel).get_all("Requires-Dist", []) if "extra ==" not in line
        )


def prepare() -> None:
    def pip(*arguments: object) -> None:
        if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
            sys.exit("The wheels could not be fetched; pip's reason is above.")

    with tempfile.TemporaryDirectory() as folder:
        # DeepSpeed has only a source archive. It compiles its operators when it needs them.
        libraries = ("deepspeed", *FOR_RECIPE)
        pip("wheel", "--no-deps", f"--wheel-dir={folder}", *pinned(*libraries))
        built = list(Path(folder).iterdir())
        if compiled := [wheel.name for wheel in built if not wheel.name.endswith("-none-any.whl")]:
            sys.exit(f"{compiled[0]} was compiled for this machine. Unset DS_BUILD_OPS and its like.")
        wanted = [*requirements(), *_needs_of(built)]
        rest = [line for line in wanted if name_of(line) not in (*MACHINES_OWN, *libraries)]
        pip("download", *_TARGET, f"--dest={folder}", *rest)
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(folder, FOLDER)
    FOLDER.chmod(0o755)
    sizes = [wheel.stat().st_size for wheel in FOLDER.iterdir()]
    print(f"{FOLDER.name}/ has {len(sizes)} wheels, {sum(sizes) / 1e6:.1f} MB, for Python 3.12 on x86-64.")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    prepare()
