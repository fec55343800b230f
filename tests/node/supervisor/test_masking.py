"""Secrets as programs really print them."""

import html
import json
import re
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostprep.node.supervisor.masking import Masker
from hostprep.node.supervisor.output import masked
from hostprep.node.supervisor.webhook import Webhook
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from hostprep.protocol.job_state import JobState
from tests.node.supervisor.test_webhook import slack  # noqa: F401

SECRETS = ["Tr0ub\\horse+staple", "Tr0ub 'a' \"b\" /&<$horse", "é€😀Tr0ub\thorse\n", "\\\\Tr0ub%25~horse'"]
QUOTINGS = {
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "json": json.dumps,
    "json-utf8": lambda text: json.dumps(text, ensure_ascii=False),
    "shell": shlex.quote,
    "quote": quote,
    "quote-plus": quote_plus,
    "lower-hex": lambda text: re.sub("%..", lambda found: found[0].lower(), quote(text, safe="")),
    "some-signs": lambda text: quote(text, safe="!$&()*+,/:;=?@"),
    "html": html.escape,
}
OUTER = ["repr", "json", "shell", "quote-plus"]


def is_hidden(text):
    return "***" in text and "Tr0ub" not in text and "horse" not in text


@pytest.mark.parametrize("name", QUOTINGS)
def test_a_secret_is_masked_when_quoted_and_when_quoted_again(name):
    for secret in SECRETS:
        once = QUOTINGS[name](secret)
        for text in (once, *(QUOTINGS[outer](once) for outer in OUTER), json.dumps(repr(once))):
            assert is_hidden(masked(f"before {text} after", [secret])), text


@pytest.mark.parametrize("script", ['printf %q "$S"', 'set -x; : "$S"', "declare -p S"])
@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_masked_as_bash_shows_it(script, secret):
    done = subprocess.run(["bash", "-c", script], env={"S": secret}, capture_output=True, text=True)
    assert is_hidden(masked(done.stdout + done.stderr, [secret]))


@given(st.text("a2'\"\\% é", min_size=1, max_size=6), st.sampled_from(list(QUOTINGS)), st.integers(1, 5))
def test_a_quoted_secret_is_masked_wherever_the_stream_is_cut(middle, name, size):
    secret = f"{middle}Tr0ub{middle}"
    text, masker = f"<{QUOTINGS[name](secret)}>", Masker([secret])
    streamed = "".join(masker.feed(text[at : at + size]) for at in range(0, len(text), size))
    assert streamed + masker.feed("", last=True) == masked(text, [secret])
    assert is_hidden(masked(text, [secret]))


def test_other_text_passes_at_once_and_unchanged():
    text = "Tr0ub\\horse, 100%25 'sure'\n"
    assert Masker(SECRETS[:1]).feed(text) == text


def test_neither_the_log_nor_the_state_nor_the_webhook_shows_it(supervisors, job, slack):  # noqa: F811
    code = "import urllib.parse as p; key = os.environ['KEY']; raise ValueError([key, p.quote_plus(key)])"
    spec = job(code, webhook="HOOK", secrets=["KEY"], retries=0)
    run = supervisors.start(spec, env=slack.env | {"KEY": SECRETS[0]}).wait(EXIT_GAVE_UP)
    assert all(map(is_hidden, (run.output, run.state.dumps(), str(slack.messages))))


def test_the_webhook_masks_a_reason_that_did_not_come_from_the_log(job, slack, monkeypatch):  # noqa: F811
    for name, value in (slack.env | {"KEY": SECRETS[1]}).items():
        monkeypatch.setenv(name, value)
    webhook = Webhook(job(webhook="HOOK", secrets=["KEY"]))
    webhook.send(JobState("failed", "", "", 0, reason=f"cannot open {SECRETS[1]!r}"))
    webhook.finish()
    assert is_hidden(str(slack.messages))
