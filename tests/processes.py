"""Killing a process on any system."""

from contextlib import suppress

import psutil


def kill(child):
    """On Windows, a virtual environment's Python is a launcher, and the real one is its child."""
    if child.poll() is not None:
        return
    descendants = psutil.Process(child.pid).children(recursive=True)
    for process in (child, *descendants):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants)
    child.wait()
