"""What doctor prints and writes."""

import gzip
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from rich.console import Console

from hostprep.cli import findings_page, findings_text, terminal
from hostprep.fleet.redaction import redacted
from hostprep.node.checks.findings import Verdict
from tests.doctor.captures.samples import LOG, SMI_TEXT

HOSTILE = (
    "<img src=x onerror=\"document.title='run'\"></pre><script>document.title='run'</script>[red]\x1b[2J"
)


def fleet():
    well = {"gpu.ecc": Verdict("pass", "fine"), "gpu.nvlink": Verdict("skip", "none")}
    hosts = {f"node{number:03}": dict(well) for number in range(200)}
    for number in range(0, 200, 5):
        hosts[f"node{number:03}"]["host.shm"] = Verdict("warn", "small " * 20, [f"{number} MB"], "mount it")
    hosts["node117"]["gpu.ecc"] = Verdict("fail", HOSTILE, [HOSTILE, "HF_TOKEN=hush"], HOSTILE)
    return hosts


def test_two_hundred_hosts_fit_a_screen_of_eighty_columns(monkeypatch):
    console = Console(width=80, force_terminal=True, color_system=None, markup=False)
    monkeypatch.setitem(terminal.say.__kwdefaults__, "to", console)
    with console.capture() as printed:
        findings_text.show(fleet())
    lines = printed.get().splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) <= 80
    assert lines[0].split()[:2] == ["fail", "gpu.ecc"]
    assert "159 hosts with no problem" in printed.get()
    assert "\x1b" not in printed.get()


def test_one_cause_of_several_findings_is_told_once(capsys):
    blind = Verdict("unknown", "could not look", ["no log here"], "sudo")
    findings_text.show({"node": {"kernel.xid": blind, "kernel.oom": blind}})
    printed = capsys.readouterr().out
    assert (printed.count("could not look"), printed.count("no log here")) == (2, 1)


def tags_in(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(page)
    return found


def test_the_page_keeps_a_nodes_text_as_text_and_needs_nothing_else(tmp_path):
    findings_page.write(tmp_path / "page.html", fleet() | {HOSTILE: {HOSTILE: Verdict("warn", "")}})
    page = (tmp_path / "page.html").read_text()
    assert not tags_in(page) & {"img", "script", "link", "src", "onerror"}
    assert "hush" not in page
    assert set(re.findall(r'href="#(.*?)"', page)) <= set(re.findall(r' id="(.*?)"', page))


@pytest.mark.full
def test_the_page_in_a_real_browser(tmp_path):
    assert shutil.which("chromium"), "this needs Debian's chromium"
    findings_page.write(tmp_path / "page.html", fleet())
    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
        f"--user-data-dir={tmp_path}/profile",
    ]
    browser = ["chromium", "--headless", *(["--no-sandbox"] if os.geteuid() == 0 else []), *offline]
    shown = subprocess.run(
        [*browser, "--dump-dom", tmp_path / "page.html"], capture_output=True, text=True
    ).stdout
    assert "<title>hostprep doctor" in shown
    assert shown.count('<th scope="row">') == 200
    assert "&lt;script&gt;" in shown
    assert not tags_in(shown) & {"img", "script"}


@pytest.mark.slow
def test_files_that_were_sent(hostprep):
    for name, text in (("log", LOG), ("smi", SMI_TEXT.replace(": 3", ": 0")), ("letter", "Dear customer,")):
        (hostprep.folder / name).write_text(text)
    assert "fallen off the bus" in hostprep("doctor", "--from", "smi", "log", "letter", status=1).stdout
    hostprep("doctor", "--from", "smi", "--strict", "--html", "page.html")
    assert "gpu.temperature" in (hostprep.folder / "page.html").read_text()
    assert (
        "letter is nothing that doctor knows"
        in hostprep("doctor", "--from", "smi", "letter", status=2).stderr
    )


@pytest.mark.slow
def test_a_snapshot_tells_what_the_machine_told(hostprep):
    live, saved = (
        json.loads(hostprep("doctor", "--json", flag, "saved", status=None).stdout)["hosts"][0]["findings"]
        for flag in ("--save", "--from")
    )
    statuses = {finding["id"]: finding["status"] for finding in live if not finding["id"].startswith("drift")}
    assert {finding["id"]: finding["status"] for finding in saved} == statuses
    document = json.loads((hostprep.folder / "saved/localhost.json").read_text())
    (hostprep.folder / "sent").write_bytes(
        gzip.compress(json.dumps(document, sort_keys=True).encode("utf-16"))
    )
    assert (
        json.loads(hostprep("doctor", "--json", "--from", "sent", status=None).stdout)["hosts"][0]["findings"]
        == saved
    )


@pytest.mark.parametrize(
    "secret",
    [
        'Acquire::http::Proxy "http://me:hu@sh@proxy:3128";',
        'WANDB_API_KEY="a \\"hush\\" b"',
        "AWS_SECRET_ACCESS_KEY=hush",
        json.dumps({"env": {"DB_PASSWORD": "hush"}, "command": ["--hub_token", "hush"]}, indent=2),
        {"env": {"HF_TOKEN": "hush"}},
        *("password=hush", "WANDB_API_KEY: hush", "HF_TOKEN='a hush'", "Authorization: Bearer hush"),
        *("--wandb-key hush", "https://s3/a?X-Amz-Signature=hush", "http://me:a/hush@proxy"),
        "use hf_hush0123456789abcdef",
    ],
)
def test_secrets_are_taken_out(secret):
    assert not re.search("hu|sh@", json.dumps(redacted(secret)).replace("hub", ""))


def test_what_only_looks_like_a_secret_stays():
    kept = {
        "start_token": "1",
        "key": "sk-ecdsa-sha2-nistp256@openssh.com AAAA",
        "text": 'TOKENIZERS_PARALLELISM="false" https://example.org/a@b --max_tokens 5',
    }
    assert redacted(kept) == kept


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("silence: gpu.eec", "Did you mean 'gpu.ecc'?"),
        ("thresholds: {gpu.pcie.replay: 3}", "Did you mean 'gpu.pcie.replays'?"),
        ("thresholds: {gpu.pcie.replays: many}", "'many' is not a number"),
    ],
)
def test_a_mistake_in_the_doctor_section_is_named(hostprep, text, said):
    (hostprep.folder / "hostprep.yaml").write_text(f"doctor:\n  {text}\n")
    assert said in hostprep("doctor", status=2).stderr
