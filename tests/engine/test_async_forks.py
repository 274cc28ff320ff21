"""A child that is forked while an `AsyncLLM` is at work either works or fails at once."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, sys, threading, warnings
from kvdecode import LLM, AsyncLLM, RequestError
warnings.simplefilter("ignore", DeprecationWarning)
llm = AsyncLLM(LLM(sys.argv[1], threads=1))
expected = llm.llm.generate([3], max_tokens=5).token_ids
paused, resumed = threading.Event(), threading.Event()

def pause(owner, name):
    usual = getattr(owner, name)
    def paused_once(*arguments):
        setattr(owner, name, usual)
        paused.set()
        resumed.wait()
        return usual(*arguments)
    setattr(owner, name, paused_once)

from kvdecode.engine import calls
places = {
    "between steps": (llm._driver, "_send"),
    "holding the lock": (calls, "drain"),
    "in a step": (llm.llm._loop, "_run"),
}
pause(*places[sys.argv[2]])
events = asyncio.new_event_loop()
begun = events.create_task(llm.generate([4], max_tokens=50, ignore_eos=True))
events.run_until_complete(asyncio.to_thread(paused.wait))

if os.fork() == 0:
    signal.alarm(60)
    for run, call in (
        (events.run_until_complete, begun), (asyncio.run, llm.generate([3], max_tokens=5))
    ):
        try:
            print(run(call).token_ids == expected, llm.llm.stats().running, flush=True)
        except RequestError as error:
            print("forked" in str(error) and "refused", flush=True)
    os._exit(0)
assert os.wait()[1] == 0
resumed.set()
assert len(events.run_until_complete(begun).token_ids) == 50
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("place", "outcome"),
    [("between steps", "True 0"), ("holding the lock", "True 0"), ("in a step", "refused")],
)
def test_the_child_never_waits_for_its_parents_thread(folder, place, outcome):
    command = [sys.executable, "-c", PROGRAM, str(folder), place]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["refused", outcome]), done.stderr
