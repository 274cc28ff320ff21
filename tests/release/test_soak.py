"""The soak script, on a tiny model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_and_no_page_is_lost_over_5000_requests(llama):
    command = [sys.executable, "-m", "benchmarks.soak", "--model", llama[0], "--kv-memory=256KiB"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for ending in ("length", "stop", "cancelled", "error", "refused", "dropped stream", "context"):
        assert re.search(rf"\d\d+ {ending}", done.stdout)
    assert re.search(r"Preemptions: [1-9]\d+\. Drafted tokens: [1-9]", done.stdout)
