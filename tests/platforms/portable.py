"""What the tests of every platform share."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from processes import kill

TESTS = Path(__file__).parents[1]
STORED = TESTS / "release/stored/0.3"
CHECKPOINT = TESTS / "weights/quantised/gptq-4"
COMMAND = [sys.executable, "-m", "kvdecode"]
IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows has this")


def run(*arguments, given=b"", status=0, **variables):
    """The command's stdout and stderr, which must be UTF-8."""
    command, environment = [*COMMAND, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, input=given, capture_output=True, env=environment)
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, err
    return out, err


@contextmanager
def started(*arguments, **options):
    """Its pipes are closed, and it is killed if it has not ended."""
    with subprocess.Popen([*map(str, arguments)], **options) as child:
        try:
            yield child
        finally:
            kill(child)


def until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
