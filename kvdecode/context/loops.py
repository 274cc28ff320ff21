"""The loops that a model's contexts run on."""

import gc
import threading
from collections.abc import Callable
from typing import NamedTuple

from kvdecode import platforms
from kvdecode.after_fork import on_fork
from kvdecode.engine.loop import Loop
from kvdecode.engine.prompts import Prompts
from kvdecode.loading import Loaded


class Home(NamedTuple):
    loop: Loop
    prompts: Prompts


class Loops:
    """An export that was joined to its embedding takes ids, so hidden states need a second loop:
    its decoder alone, which is loaded when they first come.
    """

    def __init__(self, main: Home, load_decoder: Callable[[], Loaded] | None) -> None:
        self.main = main
        self._load_decoder = load_decoder
        self._decoder: Home | None = None
        self._new_lock()
        on_fork(self, Loops._new_lock)

    def for_embeddings(self) -> Home:
        if self._load_decoder is None:
            return self.main
        with self._lock:
            self.main.loop.check_open()
            if self._decoder is None:
                loaded = self._load_decoder()
                prompts = Prompts(loaded, loaded.runner.limits.max_length)
                self._decoder = Home(Loop(loaded.runner, prefix_cache=False), prompts)
            return self._decoder

    def close(self) -> None:
        self.main.loop.close()
        with self._lock:
            if self._decoder is not None:
                self._decoder.loop.close()
        if platforms.PINS_OPEN_FILES:
            gc.collect()  # Probing and tracing an export leave cycles that have its files mapped.

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
