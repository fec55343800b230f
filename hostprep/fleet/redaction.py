"""Takes passwords and tokens out of what is meant to be sent to someone else."""

import re
from typing import Any

HIDDEN = "***"
_NAME = (
    r"[A-Z0-9_]{0,60}(?:TOKEN|SECRET|PASSWORD|PASSWD|_PASS|_KEY|CREDENTIALS?|WEBHOOK)(?:_[A-Z0-9_]{1,60})?"
)
_ANY_CASE = r"(?i:token|secret|password|passwd|signature|api[_-]?key|access[_-]key|wandb[_-]key)"
_VALUE = r"""(?:(?<=")(?:[^"\\\n]|\\.)+|'[^'\n]*'|[^\s"&]+)"""
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<kept>://)(?:[^\s/]{1,500}|[^\s/:]{1,99}:(?!\d+/)\S{1,500})(?=@)",
        rf"""(?P<kept>(?:\b{_NAME}|{_ANY_CASE})(?:="?|": *"|: (?!")))(?![\[{{]){_VALUE}""",
        rf"""(?P<kept>--[\w-]{{0,20}}{_ANY_CASE}(?: |",\s*")){_VALUE}""",
        r"(?P<kept>Bearer |hooks\.slack\.com/)[\w./+=-]+",
        r"(?P<kept>\b)(?:hf_|gh[pousr]_|github_pat_|sk-(?!ecdsa)|xox[abp]-|AKIA)[A-Za-z0-9_-]{16,}",
    )
]


def redacted(value: Any) -> Any:
    """By their shape or their variable's name. A job's `secrets` are never read in the first place."""
    if isinstance(value, dict):
        return {
            redacted(name): HIDDEN if isinstance(each, str) and re.fullmatch(_NAME, name) else redacted(each)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(each) for each in value]
    if isinstance(value, str):
        for secret in _SECRETS:
            value = secret.sub(rf"\g<kept>{HIDDEN}", value)
    return value
