"""A reply as a row of blocks, which is how /v1/responses and /v1/messages give it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, TypeAlias, cast

from kvdecode.engine.generation import Generation
from kvdecode.results import Completion, Delta, ToolCallDelta
from kvdecode.server.api.answer import Answer

BlockKind: TypeAlias = Literal["reasoning", "content", "call"]


class _Edge(Enum):
    OPEN = auto()
    CLOSE = auto()


@dataclass(slots=True)
class ReplyBlock:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """One block is open at a time. They are the same blocks, streamed or whole.

    Text may follow a call that the model chose to make, so such calls wait for the end.
    """

    def __init__(self, task: Generation, streams: bool, must_call: bool) -> None:
        super().__init__([task], streams)
        self.task = task
        self.blocks: list[ReplyBlock] = []
        self._holds_calls = not must_call
        self._calls: list[ToolCallDelta] = []
        self._begun = False

    @property
    def completion(self) -> Completion:
        return cast(Completion, self.task.completion)

    def whole(self, deltas: Iterable[Delta]) -> Iterator[str]:
        for _ in self._changes(deltas):  # It fills `blocks`.
            pass
        yield from self._whole()

    def events(self, deltas: Iterable[Delta]) -> Iterator[str]:
        yield from self._begin_once()
        for block, change in self._changes(deltas):
            if change is _Edge.OPEN:
                yield from self._open(block)
            elif change is _Edge.CLOSE:
                yield from self._close(block)
            else:
                yield from self._add(block, change)

    def heartbeat(self) -> str:
        return "".join(self._begin_once()) + self._ping()

    def _begin_once(self) -> Iterator[str]:
        if not self._begun:
            self._begun = True
            yield from self._begin()

    def _changes(self, deltas: Iterable[Delta]) -> Iterator[tuple[ReplyBlock, str | _Edge]]:
        """A block as it opens, with each piece that it gains, and as it closes."""
        for delta in deltas:
            if delta.reasoning:
                yield from self._extend("reasoning", delta.reasoning)
            if delta.content:
                yield from self._extend("content", delta.content)
            self._calls += delta.tool_calls
            if delta.completion is not None or not self._holds_calls:
                calls, self._calls = self._calls, []
                for call in calls:
                    yield from self._extend("call", call.arguments, call.id or "", call.name or "")
            if delta.completion is not None:
                if not self.blocks:
                    yield from self._extend("content", "")
                last = self.blocks[-1]
                if last.kind == "call":
                    last.is_whole = last.call_id in [c.id for c in delta.completion.tool_calls]
                else:
                    last.is_whole = delta.finish_reason == "stop"
                yield last, _Edge.CLOSE

    def _extend(
        self, kind: BlockKind, piece: str, call_id: str = "", name: str = ""
    ) -> Iterator[tuple[ReplyBlock, str | _Edge]]:
        if name or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield self.blocks[-1], _Edge.CLOSE
            self.blocks.append(ReplyBlock(len(self.blocks), kind, call_id, name))
            yield self.blocks[-1], _Edge.OPEN
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield self.blocks[-1], piece

    @abstractmethod
    def _whole(self) -> Iterator[str]:
        """The answer's JSON, once `blocks` has them all. The rest are the stream's events."""

    @abstractmethod
    def _begin(self) -> Iterator[str]: ...

    @abstractmethod
    def _open(self, block: ReplyBlock) -> Iterator[str]: ...

    @abstractmethod
    def _add(self, block: ReplyBlock, piece: str) -> Iterator[str]: ...

    @abstractmethod
    def _close(self, block: ReplyBlock) -> Iterator[str]: ...

    @abstractmethod
    def _ping(self) -> str: ...
