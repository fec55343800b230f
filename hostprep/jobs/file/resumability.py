"""Whether hostprep can resume a job, as far as its source tells before it has run."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hostprep.jobs.file.schema import Job

# None of these trains with a Trainer unless the script names one.
_PLAIN_LIBRARIES = {
    *("accelerate", "datasets", "deepspeed", "einops", "matplotlib", "numpy", "pandas", "peft", "PIL"),
    *("safetensors", "scipy", "sklearn", "tiktoken", "timm", "tokenizers", "torch", "torchvision", "tqdm"),
    *("transformers", "wandb", "yaml"),
    *sys.stdlib_module_names,
}
_MAY_RESUME = re.compile(rb"Trainer|hostprep_|subprocess|runpy|import_?(lib|_)|os\.(system|exec|spawn|popen)")


def can_resume(job: Job) -> bool | None:
    """By itself, at level 1. None if only running it will tell."""
    settings = job.settings
    if settings.resume_option:
        return False
    if settings.recipe or not settings.runtime:
        return settings.runtime
    script = settings.script
    if settings.command and re.fullmatch(r"python[\d.]*", Path(settings.command[0]).name):
        script = next((word for word in [*settings.command[1:], *settings.args] if word != "-u"), None)
    if script is None or script.startswith(("/", "-")) or settings.setup:
        return None
    entry = job.folder / script
    seen, pending = set(), [entry]
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        try:
            source = path.read_bytes()
            named = list(_named_in(ast.parse(source), path, [entry.parent, job.folder]))
        except (OSError, SyntaxError, ValueError):
            return None
        if _MAY_RESUME.search(source) or None in named:
            return None
        pending += filter(None, named)
    return False


def _named_in(tree: ast.AST, path: Path, tops: list[Path]) -> Iterator[Path | None]:
    """The files that it imports or names, and None for each library that is unknown."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"[\w./-]{1,200}\.py", str(node.value)):
            yield from (top / str(node.value) for top in tops if (top / str(node.value)).is_file())
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from path.parent.rglob("*.py")
        elif isinstance(node, ast.ImportFrom):
            yield from _files_of(node.module or "", tops)
        elif isinstance(node, ast.Import):
            yield from (file for each in node.names for file in _files_of(each.name, tops))


def _files_of(module: str, tops: list[Path]) -> Sequence[Path | None]:
    name = module.partition(".")[0]
    own = [file for top in tops for file in (*top.glob(f"{name}.py"), *top.glob(f"{name}/**/*.py"))]
    return own if own or name in _PLAIN_LIBRARIES else [None]
