"""Proposes a job file's `resume:` lines, from what the script has written and the options in its source."""

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path

from hostprep.node.supervisor.saves import is_weights
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.resume_pattern import OUTPUT_VARIABLE

# accelerate, DeepSpeed, torch's distributed checkpoint and transformers save whole folders.
_OF_A_FOLDER = re.compile(r"random_states_\d+\.pkl|.*_states\.pt|.*\.distcp|(optimizer|scheduler)\.(bin|pt)")
_OPTION = re.compile(r"""["'](--[\w-]*(?:resume|restore|load|ckpt|checkpoint)[\w-]*)["']([^\n]*)""")
_NOT_TO_RESUME = re.compile(
    r"steps|every|interval|freq|limit|gradient|activation|save|load(er|_in)|(up|down|off)load"
)


def resume_lines(spec: JobSpec, files: list[str]) -> str:
    """On one line, which is YAML too."""
    pattern = _pattern([Path(file) for file in files], spec)
    words = _option(spec) or ["--YOUR-OPTION", "{checkpoint}"]
    return f"resume: {{checkpoints: {json.dumps(pattern)}, args: {json.dumps(words)}}}"


def _pattern(files: list[Path], spec: JobSpec) -> str:
    tops = {f"{OUTPUT_VARIABLE}/": Path(spec.output_dir).resolve(), "": Path(spec.workdir).resolve()}
    folders = {file.parent for file in files if _OF_A_FOLDER.fullmatch(file.name)}
    weights = [file for file in files if is_weights(file) and file.parent not in folders]
    found: Counter[str] = Counter()
    for path in (*sorted(folders), *(weights or ([] if folders else files))):
        path = path.resolve()
        prefix = next((prefix for prefix, top in tops.items() if path.is_relative_to(top)), None)
        parts = list(path.parts if prefix is None else path.relative_to(tops[prefix]).parts)
        numbered = [at for at, part in enumerate(parts) if re.search(r"\d", part)][-2:]
        # A numbered folder of several files is one checkpoint.
        if (
            path not in folders
            and len(parts) - 2 in numbered
            and re.search(r"(^|[^a-z])\d|step|epoch", parts[-2])
        ):
            parts.pop()
        if parts:
            parts[-1] = re.sub(r"\d+(\.\d+)*", "*", parts[-1])
        text = (prefix or "") + os.path.join("", *parts)
        found[text.rstrip("/")] += 0 if "best" in text or "final" in text else 1 + (path in folders)
    return found.most_common(1)[0][0]


def _option(spec: JobSpec) -> list[str] | None:
    scripts = [word for text in spec.command for word in text.split() if word.endswith(".py")]
    source = ""
    for script in scripts:
        with contextlib.suppress(OSError):
            source += Path(spec.workdir, script).read_text(errors="replace")
    found = [(name, rest) for name, rest in _OPTION.findall(source) if not _NOT_TO_RESUME.search(name)]
    for name, rest in sorted(found, key=lambda each: "resume" not in each[0]):
        return [name] if "store_true" in rest else [name, "{checkpoint}"]
    # A variable that the script sets from its command line, as nanoGPT's `init_from`.
    compared = re.search(r"""(\w+) *== *["']resume["']""", source)
    return [f"--{compared[1]}=resume"] if compared else None
