"""Windows' rules for files that are open or mapped, enforced on Linux. Wine keeps only some."""

import errno
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from kvdecode import platforms

_enforcing = []


@contextmanager
def rules_of_windows():
    """Only this process's files count."""
    with mock.patch.multiple(platforms, PINS_OPEN_FILES=True, exchange=lambda *_: False):
        _enforcing.append(True)
        try:
            yield
        finally:
            _enforcing.pop()


def _mapped():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line[line.index("/") :] for line in lines if "/" in line}


def _opened():
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if link.is_file() and (name := link.readlink()).suffix != ".lock":
                yield str(name)


def _refuse(path, folder, held):
    if folder not in (None, -1):
        path = Path(f"/proc/self/fd/{folder}").readlink() / os.fsdecode(path)
    path = Path(os.fsdecode(path))
    real = f"{path.parent.resolve() / path.name}/"
    if any(f"{name}/".startswith(real) for name in held):
        raise PermissionError(errno.EACCES, "It is in use", str(path))


def _audit(event, arguments):
    if not _enforcing:
        return
    if event == "os.remove":
        _refuse(*arguments, [*_mapped(), *_opened()])
    elif event == "os.rename":
        _refuse(*arguments[0::2], held := [*_mapped(), *_opened()])
        _refuse(*arguments[1::2], held)
    elif event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
        _refuse(arguments[0], None, _mapped())


sys.addaudithook(_audit)
