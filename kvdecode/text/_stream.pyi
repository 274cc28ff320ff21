from collections.abc import Mapping, Sequence

from kvdecode.text.token_bytes import Spelling

class TextStream:
    def __init__(
        self,
        spelling: Spelling,
        context_ids: Sequence[int],
        stop: Sequence[bytes],
        spelt: Mapping[int, bytes] | None = None,
    ) -> None: ...
    @property
    def stopped(self) -> bool: ...
    def push(self, token_id: int, may_stop: bool = True) -> str: ...
    def push_unseen(self, token_id: int, may_stop: bool = True) -> str: ...
    def flush(self) -> str: ...
