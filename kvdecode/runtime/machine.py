"""How much of this machine the process may use. Where a file is missing, it sets no limit."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from kvdecode.platforms import physical_cores, physical_memory, system_text

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LIMITS = Path("/proc/self/limits")


def usable_cores() -> int:
    """Physical cores within the process's affinity and its cgroup's quota."""
    cores = physical_cores()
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
    total = physical_memory()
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
