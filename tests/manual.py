"""The pages of the manual, taken apart for the tests that follow them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def lines_under(page, heading):
    """Of the first shell block there, without their comments."""
    text = (ROOT / page).read_text().partition(f"# {heading}\n")[2]
    return [line for raw in blocks(text, "sh")[0].splitlines() if (line := raw.partition(" #")[0].strip())]
