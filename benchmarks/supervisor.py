"""The supervisor's own memory and CPU time under `job run`, while a job with a secret logs ever more."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.figures import HOSTPREP, report

SECONDS = 15
LINE = "{'loss': 1.2345, 'grad_norm': 0.6789, 'learning_rate': 0.0001234, 'epoch': 0.123, 'tokens': 12}\n"
LOGGER = """
import os, sys, time
line, rate, began, written = sys.argv[1].encode(), float(sys.argv[2]), time.monotonic(), 0
while True:
    os.write(1, line)
    written += 1
    if (ahead := written / rate - (time.monotonic() - began)) > 0:
        time.sleep(ahead)
"""


def cost(lines_a_second):
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", LOGGER, LINE, str(lines_a_second)]
        job = {"name": "noisy", "command": command, "python": sys.executable, "secrets": ["TOKEN"]}
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        env = os.environ | {"TOKEN": "hf_0123456789abcdefghijklmnopqrstuv", "XDG_STATE_HOME": scratch}
        process = psutil.Popen(
            [*HOSTPREP, "job", "run", "job.yaml"], cwd=scratch, env=env, stdout=subprocess.DEVNULL
        )
        try:
            time.sleep(3)
            before, written = sum(process.cpu_times()[:2]), process.io_counters().write_chars
            time.sleep(SECONDS)
            share = (sum(process.cpu_times()[:2]) - before) / SECONDS
            return (
                share,
                process.memory_info().rss / 1e6,
                (process.io_counters().write_chars - written) / SECONDS,
            )
        finally:
            process.terminate()
            process.wait()


if __name__ == "__main__":
    for rate in (1, 1000, 10_000, 10**9):
        share, megabytes, relayed = cost(rate)
        figures = f"{share:.1%} of a core and {megabytes:.0f} MB"
        report(
            f"relaying {relayed / len(LINE):,.0f} lines a second",
            figures,
            "1% and 50 MB",
            share < 0.01 and megabytes < 50,
        )
