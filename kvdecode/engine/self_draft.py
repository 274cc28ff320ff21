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
from kvdecode.graphs.manifest import Manifest
from kvdecode.loading import Loaded
from kvdecode.runtime import Options, Row, Sampler
from kvdecode.weights.low_rank import distinct

_FEW = 2
"""Only a step of so few tokens is a reason to bring the copy into memory."""
_OVERHEAD = 1.15
"""The copy's step shrinks less than its weights do."""


class SelfDraft(Drafter):
    def __init__(self, folder: Path, original: Manifest, model: Loaded, options: Options) -> None:
        manifest, target = Manifest.read(folder), model.runner
        if manifest.fingerprint != target.fingerprint:
            raise ModelError(f"{folder} is a copy of other weights. Delete it.")
        self.price = _OVERHEAD * manifest.weight_bytes / original.weight_bytes
        self.runner = runtime.open_built(
            folder, options, owner=target, adapters=distinct(model.adapters)
        )
        self.is_wanted = False

    def is_ready(self, fed: int) -> bool:
        self.is_wanted |= fed <= _FEW
        return self.is_wanted

    def step(self, drafts: dict[Draft, tuple[Row, Sampler]]) -> Iterator[tuple[Draft, int, Logits]]:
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
        self.runner.close()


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
