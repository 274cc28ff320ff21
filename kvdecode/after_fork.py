"""Mend objects in a forked child, which inherits the locks of other threads but not the threads."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from kvdecode.errors import RequestError

T = TypeVar("T")

no_fork = threading.RLock()
"""A fork waits for it. Hold it for a late import: a child would wait for ever for half of one."""
_menders: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def on_fork(owner: T, mend: Callable[[T], None]) -> None:
    """Call `mend(owner)` in every child that is forked while `owner` lives."""
    _menders[owner] = mend


def refuse_forked(what: str) -> NoReturn:
    raise RequestError(
        f"This process was forked while another thread was using {what}, so its copy is half "
        'written. Load the model again here, or start processes with the "spawn" method.'
    )


def _mend_all() -> None:
    no_fork.release()
    for owner, mend in list(_menders.items()):
        mend(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_mend_all
    )
