"""The memory that all requests hold together, and who gives way when it runs out."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kvdecode.after_fork import on_fork
from kvdecode.server.errors import ApiError

_CONNECTION = 64 * 1024
"""What a request holds before it has sent anything."""


class Claim:
    """One request's share. Any thread may change it."""

    def __init__(self, memory: "Memory") -> None:
        self.most = memory.limit // 2
        """For one request."""
        self.waiting_since: float | None = None
        """When it began to wait for its client, if it does."""
        self.waited = 0.0
        """Seconds that it has waited before."""
        self.measure: Callable[[], int] | None = None
        """The size of a request that grows."""
        self.revoked: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._memory = memory
        memory.open(self)

    def hold(self, size: int) -> None:
        """In place of what it held. Raises if it is this request that has to give way."""
        if not self._memory.resize(self, _CONNECTION + size):
            raise self.refusal()

    def release(self) -> None:
        self.measure = None
        self._memory.close(self)

    def refusal(self) -> ApiError:
        return ApiError(
            429,
            f"Requests hold all {self._memory.limit >> 20} MiB that the server allows them, and "
            "this one held the most, or kept it waiting. Try again shortly, ask for less at once, "
            "or raise --max-memory.",
            code="memory_full",
        )


class Memory:
    """Past the limit the largest request gives way, and each second spent on its client counts.

    So stalled clients go first, and no crowd of large requests keeps a small one out.
    """

    def __init__(self, limit: int, on_refusal: Callable[[], None]) -> None:
        self.limit = limit
        self._on_refusal = on_refusal
        self._reset()
        on_fork(self, Memory._reset)

    def open(self, claim: Claim) -> None:
        with self._lock:
            self._sizes[claim] = 0

    def close(self, claim: Claim) -> None:
        with self._lock:
            self.held -= self._sizes.pop(claim, 0)

    def resize(self, claim: Claim, size: int) -> bool:
        """Whether the claim is still open. One that is alone always stays so."""
        now = time.monotonic()

        def burden(other: Claim) -> float:
            return self._sizes[other] * (1 + other.waited + now - (other.waiting_since or now))

        with self._lock:
            if claim in self._sizes:
                self.held += size - self._sizes[claim]
                self._sizes[claim] = size
            while self.held > self.limit and len(self._sizes) > 1:
                self._revoke(max(reversed(self._sizes), key=burden))
            return claim in self._sizes

    def _revoke(self, claim: Claim) -> None:
        self.held -= self._sizes.pop(claim)
        self._on_refusal()
        with suppress(RuntimeError):  # Its event loop has closed.
            claim.revoked.get_loop().call_soon_threadsafe(claim.revoked.set_result, None)

    def _reset(self) -> None:
        self.held = 0
        self._sizes: dict[Claim, int] = {}
        self._lock = threading.RLock()  # The collector may close a request at any point.
