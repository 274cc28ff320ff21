"""How much of this machine the process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIMITS = Path("/proc/self/limits")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores within the process's affinity and its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        siblings = "cpu{}/topology/thread_siblings_list"
        cpus = os.sched_getaffinity(0)
        cores = len({system_text(_CPUS / siblings.format(cpu)) or cpu for cpu in cpus})
    else:
        cores = os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = system_text(group / "cpu.max") or " ".join(
            system_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        match quota.split():
            case [allowed, period] if allowed.isdigit():
                cores = min(cores, math.ceil(int(allowed) / int(period)))
    return max(cores, 1)


def usable_memory() -> int:
    """Bytes of physical memory within the limits of the cgroup and of `ulimit -v`."""
    total = 8 << 30
    with contextlib.suppress(AttributeError, ValueError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if found := re.search(r"^Max address space +(\d+)", system_text(_LIMITS), re.MULTILINE):
        total = min(total, int(found[1]))
    for group in _groups("memory"):
        limit = system_text(group / "memory.max") or system_text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            total = min(total, int(limit))
    return total


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 2 or 1."""
    for line in system_text(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(name.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def system_text(path: Path) -> str:
    """Nothing, where this system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
