"""Drafts from a low-bit copy of the model, which works on the model's own KV.

It reads what the model has cached, so it has no prompt to read and no books to keep. It writes only
where the step that checks the draft then writes again, and none of that counts as cached before.
"""

from collections.abc import Iterator
from pathlib import Path

from kvdecode import runtime
from kvdecode.engine.drafter import Draft, Drafter
from kvdecode.engine.task import Logits
from kvdecode.errors import KVDecodeError, ModelError
from kvdecode.graphs.low_bit_copy import LowBitCopy
from kvdecode.graphs.manifest import Manifest
from kvdecode.runtime import Options, Row, Runner, Sampler

_FEW = 2
"""Only steps of so few tokens are a reason to open the copy, or to make it."""
_PATIENCE = 16
"""So many of those steps come before it is made, and between two looks for it."""
_OVERHEAD = 1.15
"""The copy's step shrinks less than its weights do."""


class SelfDraft(Drafter):
    def __init__(self, copy: LowBitCopy, target: Runner, options: Options) -> None:
        self.runner: Runner | None = None
        self._awaited: LowBitCopy | None = copy
        self._target, self._options = target, options
        self._weight_bytes = copy.original.weight_bytes
        self._steps = 0

    def open(self, folder: Path) -> None:
        manifest, target = Manifest.read(folder), self._target
        if manifest.fingerprint != target.fingerprint:
            raise ModelError(f"{folder} is a copy of other weights. Delete it.")
        self.price = _OVERHEAD * manifest.weight_bytes / self._weight_bytes
        self.runner, self._awaited = runtime.open_built(folder, self._options, owner=target), None

    def is_ready(self, fed: int) -> bool:
        if self._awaited is not None and fed <= _FEW:
            self._steps += 1
            if self._steps % _PATIENCE == 1:
                self._look_for(self._awaited)
        return self.runner is not None

    def step(self, drafts: dict[Draft, tuple[Row, Sampler]]) -> Iterator[tuple[Draft, int, Logits]]:
        assert self.runner is not None
        rows = [_part(row, len(draft.guesses), sampler) for draft, (row, sampler) in drafts.items()]
        try:
            tokens = self.runner.step(rows)
        except (KVDecodeError, MemoryError):
            tokens = [runtime.UNSOUND] * len(rows)
        for result, (draft, token) in enumerate(zip(drafts, tokens, strict=True)):
            if token >= 0:
                yield draft, token, self.runner.logits[result]
            else:
                draft.request.failed = True

    def close(self) -> None:
        if self.runner is not None:
            self.runner.close()

    def _look_for(self, copy: LowBitCopy) -> None:
        """No request fails for want of the copy."""
        try:
            if not copy.fits_beside(self._target.kv_bytes, runtime.usable_memory()):
                self._awaited = None
            elif folder := copy.find():
                self.open(folder)
            elif self._steps > _PATIENCE:
                copy.make_in_background()
        except (KVDecodeError, MemoryError, OSError, RuntimeError):  # the last: no more threads
            self._awaited = None


def _part(row: Row, index: int, sampler: Sampler) -> Row:
    """One token of a row that keeps its state after each."""
    return row._replace(
        tokens=[row.tokens[index]],
        position=row.position + index,
        results=1,
        sampler=sampler,
        slot=row.saves[index - 1][1] if index and row.saves else row.slot,
        saves=row.saves[index : index + 1],
    )
