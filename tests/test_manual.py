"""What the manual shows is true of the program. tests/e2e/test_walkthroughs.py follows it on nodes."""

import re
import shlex
import subprocess
import sys

import pytest
import typer

from hostprep.cli.main import app
from hostprep.config.loading import load_settings
from hostprep.config.schema import Config
from hostprep.config.yamlfile import parse_yaml
from hostprep.jobs.file.schema import JobFile
from tests.manual import PAGES, ROOT, blocks

PROGRAM = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(group=PROGRAM, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def parse(line):
    """As far as a command gets before it begins its work."""
    command, words = PROGRAM, shlex.split(line)
    while hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    command.make_context("hostprep", words)


def calls_in(script):
    return re.findall(
        r"(?:^|[|$] |&& |sudo )hostprep\b[)\"]* ([^#|>&\n]+)", script.replace("command -v", "$"), re.MULTILINE
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_parse_below_can_fail():
    assert calls_in('sudo "$(command -v hostprep)" apply --local # x\nhostprep init a && cd a') == [
        "apply --local ",
        "init a ",
    ]
    with pytest.raises(Exception, match="No such option"):
        parse("plan --dry")


@each_page
def test_every_command_line_parses(page):
    for script in blocks(page.read_text(), "(?:sh|console)"):
        for line in calls_in(script):
            parse(line)


@each_page
def test_every_flag_that_is_named_with_a_command_is_one_of_its_own(page):
    for name, command in commands():
        known = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        program = "hostprep " if name == "ssh" else "(?:hostprep )?"  # a bare `ssh` is OpenSSH's
        for mention in re.findall(rf"`{program}{name} ([^`]*)`", page.read_text()):
            own = mention.partition("-- ")[0]
            assert set(re.findall(r"(?<!\S)--?[A-Za-z][\w-]*", own)) <= known, mention


@each_page
def test_every_yaml_example_is_valid(page):
    for text in blocks(page.read_text(), "yaml"):
        data = parse_yaml(text, page.name).data
        if all(key.startswith("hostprep_") for key in data):
            load_settings(None).for_host(data, str)
        elif data.keys() <= Config.model_fields.keys():
            Config.model_validate(data)
        else:
            has_entry = data.keys() & {"script", "module", "command", "recipe"}
            JobFile.model_validate({"name": "example"} | ({} if has_entry else {"script": "train.py"}) | data)


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {str(page.relative_to(ROOT)) for page in PAGES[1:]}


def test_the_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/generate-reference", "--check"], check=True)


@pytest.mark.parametrize(("name", "command"), list(commands()), ids=[name for name, _ in commands()])
def test_every_commands_help_has_an_example_that_parses_and_explains_each_option(name, command):
    examples = calls_in(command.epilog.removeprefix("Example: "))
    assert any(example.startswith(name) for example in examples)
    for example in examples:
        parse(example)
    assert all(
        option.help for option in command.params if option.opts[0].startswith("-") and not option.hidden
    )


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("job st", "start status stop"), ("apply --only k", "kernel"), ("job export --to k", "kuberay")],
)
def test_the_shell_completes(hostprep, typed, offered):
    asked = {"COMP_WORDS": f"hostprep {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert hostprep(env=asked | {"_HOSTPREP_COMPLETE": "complete_bash"}).stdout.split() == offered.split()
