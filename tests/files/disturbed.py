"""Do one job again and again, disturbing it a little later each time, until it finishes.

    python disturbed.py kill|fill|protect JOB MODEL ROOT

Each attempt starts from a copy of ROOT/before in ROOT/work. What it left is kept as ROOT/after/N,
and how it ended is printed as a line. `fill` and `protect` need a mount namespace.
"""

import importlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from mock_hub import REPO

from kvdecode import LLM, KVDecodeError, weights
from kvdecode.files import locate

DISK_BYTES = 8 << 20
CHANGES = {"os.rename", "os.symlink", "os.remove", "os.rmdir"}


def load(model, work):
    with LLM(model, device="cpu", threads=1) as llm:
        llm.generate([3], max_tokens=1)


def build(model, work):
    weights.build(locate(model), work / "built", "fp32")


def save(model, work):
    with LLM(model, device="cpu", threads=1) as llm, llm.context() as context:
        context.append(list(range(3, 200)))
        context.save(work / "saved")


def kill(attempt, work):
    """Die just before the attempt's change to the folder."""
    count = itertools.count()

    def hook(event, arguments):
        writes = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and not str(arguments[0]).endswith(".lock") and next(count) == attempt:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def fill(attempt, work):
    room = 4096 * (attempt if attempt < 8 else (attempt - 5) ** 3 // 2)
    (work / "ballast").write_bytes(bytes(shutil.disk_usage(work).free - room))


def protect(attempt, work):
    if attempt == 0:
        subprocess.run(["mount", "-o", "remount,bind,ro", work], check=True)


def attempt_in_child(disturb, attempt, job, model, work):
    if (child := os.fork()) == 0:
        disturb(attempt, work)
        try:
            job(model, work)
        except KVDecodeError as error:
            print(error)
            sys.exit(3)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 3, -signal.SIGKILL), status
    if status != 3:
        print("killed" if status else "done", flush=True)
    return status == 0


def main(how, name, model, root):
    disturb, job, work = globals()[how], globals()[name], Path(root, "work")
    work.mkdir()
    # What is slow to import is imported once, before the forks.
    for module in ("graphs.cpu", "graphs.gpu", "weights.readers"):
        importlib.import_module(f"kvdecode.{module}")
    if model == REPO:
        importlib.import_module("huggingface_hub.file_download")
        locate(model).files()

    for attempt in itertools.count():
        if disturb is not kill:
            mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", work]
            subprocess.run(mount, check=True)
        shutil.copytree(Path(root, "before"), work, symlinks=True, dirs_exist_ok=True)
        stride = 3 if (disturb, model) == (kill, REPO) else 1  # Each file's download is alike.
        finished = attempt_in_child(disturb, attempt * stride, job, model, work)
        after = Path(root, "after", str(attempt))
        shutil.copytree(work, after, symlinks=True, ignore=shutil.ignore_patterns("ballast"))
        if finished:
            return
        if disturb is kill:
            shutil.rmtree(work)


if __name__ == "__main__":
    main(*sys.argv[1:])
