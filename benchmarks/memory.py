"""This process's memory, on Linux."""

import re
from pathlib import Path


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    """The most that was resident since `reset_peak`."""
    return _status("VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
