"""What differs between Linux, macOS and Windows. No other module asks which one this is."""

import ctypes
import errno
import os
import platform
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

IS_LINUX = sys.platform == "linux"
"""CUDA is used only there, and only there does WebGPU run on Vulkan."""

if sys.platform == "win32":
    import msvcrt
    import winreg

    PINS_OPEN_FILES = True
    """Whether a file that is open or mapped can be neither removed nor renamed, nor its folder."""
    CLOSED_PIPE = errno.EINVAL
    END_OF_INPUT = "Ctrl-Z and Enter"
    STOP_SIGNAL = signal.SIGBREAK
    """What ends a server, besides Ctrl-C."""
    REUSE_ADDRESS = False
    """Here it would let a second server take a port in use, and a restart does not need it."""
else:
    import resource

    PINS_OPEN_FILES, CLOSED_PIPE, END_OF_INPUT = False, errno.EPIPE, "Ctrl-D"
    STOP_SIGNAL, REUSE_ADDRESS = signal.SIGTERM, True

_CPUS = Path("/sys/devices/system/cpu")
_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2
_CLIENT_LEFT = (64, 1236, 10053, 10054)  # Windows' codes for a connection that was reset
_BEYOND_ANY_END = 1 << 40
_TICKS_BEFORE_1970 = 116_444_736 * 10**9


def system_text(path: Path) -> str:
    """Nothing, where this system has no such file."""
    try:
        return path.read_text("utf-8", errors="replace").strip()
    except OSError:
        return ""


def physical_cores() -> int:
    """Those within the process's affinity. A Mac's efficiency cores would hold the others up."""
    if sys.platform == "win32":
        import psutil

        allowed = len(psutil.Process().cpu_affinity() or ()) or os.cpu_count() or 1
        return min(psutil.cpu_count(logical=False) or allowed, allowed)
    if sys.platform == "darwin":
        levels = [f"hw.perflevel{n}" for n in range(_sysctl_number("hw.nperflevels"))]
        fast = [level for level in levels if not _sysctl(f"{level}.name").startswith(b"Effic")]
        return sum(_sysctl_number(f"{level}.physicalcpu") for level in fast or ["hw"])
    siblings, cpus = "cpu{}/topology/thread_siblings_list", os.sched_getaffinity(0)
    return len({system_text(_CPUS / siblings.format(cpu)) or cpu for cpu in cpus})


def physical_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def describe_cpu() -> tuple[str, list[str]]:
    """Its name and, on Linux, its features."""
    if sys.platform == "win32":
        first = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first) as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip(), []
    elif sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(), []
    else:
        facts = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", system_text(Path("/proc/cpuinfo"))))
        features = facts.get("flags") or facts.get("Features", "")
        return facts.get("model name") or platform.machine(), features.split()


def cache_home() -> str:
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    return "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"


def rename(source: Path, target: Path, patience: float = 2) -> None:
    """As `os.replace`. On Windows it waits so many seconds for a scanner or a reader to let go."""
    deadline = time.monotonic() + patience
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if not PINS_OPEN_FILES:
                raise
            if time.monotonic() >= deadline:
                error.strerror = "A program or a loaded model has it open, or it is read-only"
                raise
        time.sleep(0.02)


def exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step, which Linux and macOS can on most local file systems."""
    if sys.platform == "win32":
        return False
    if sys.platform == "darwin":
        return not ctypes.CDLL(None).renamex_np(bytes(one), bytes(other), _RENAME_SWAP)
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE
    return swap is not None and not swap(*arguments)


def try_to_lock(descriptor: int) -> bool:
    """Until the file is closed. It keeps out others who ask for the lock, but no reader."""
    try:
        if sys.platform == "win32":  # where nobody else can read the bytes that are locked
            os.lseek(descriptor, _BEYOND_ANY_END, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            os.lseek(descriptor, 0, os.SEEK_END)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def change_time(descriptor: int) -> int:
    """When a file last changed in any way, in nanoseconds."""
    status = os.fstat(descriptor)
    if sys.platform == "win32":  # where `st_ctime` is when it was made
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO. On FAT, the fourth stays zero.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        return int(times[3] - _TICKS_BEFORE_1970) * 100 if times[3] else status.st_mtime_ns
    return status.st_ctime_ns


def lasting_name(descriptor: int, name: Path) -> Path:
    """A path to an open file that holds even if the file is moved."""
    alias = Path(f"/dev/fd/{descriptor}")
    return alias if not PINS_OPEN_FILES and alias.exists() else name


def allow_open_files(wanted: int) -> int:
    """Returns how many of them the process may have."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if sys.platform == "darwin":  # which calls itself unlimited, and then refuses
            wanted = min(wanted, _sysctl_number("kern.maxfilesperproc"))
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


def server_loop() -> "AbstractEventLoop":
    """Windows' own stops listening for good if a client leaves just before it is accepted."""
    import asyncio

    if sys.platform == "win32":

        class Persistent(asyncio.IocpProactor):
            def accept(self, listener: Any) -> Any:
                return asyncio.ensure_future(self._next_client(listener))

            async def _next_client(self, listener: Any) -> Any:
                while True:
                    try:
                        return await super().accept(listener)
                    except OSError as error:
                        if error.winerror not in _CLIENT_LEFT:
                            raise

        return asyncio.ProactorEventLoop(Persistent())
    return asyncio.SelectorEventLoop()


def shell_command(words: Sequence[str]) -> str:
    """As a user would type it. On Windows, that is into the Command Prompt."""
    if sys.platform == "win32":
        return " ".join(w if re.fullmatch(r"[\w.:\\-]+", w) else f'"{w}"' for w in words)
    return shlex.join(words)


def unset_command(variable: str) -> str:
    return f"set {variable}=" if sys.platform == "win32" else f"unset {variable}"


def _sysctl(name: str) -> bytes:
    """Nothing, for a name that this Mac lacks."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ask, nothing = ctypes.CDLL(None).sysctlbyname, ctypes.c_size_t(0)
    return (
        b""
        if ask(name.encode(), value, ctypes.byref(size), None, nothing)
        else value.raw[: size.value]
    )


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)
