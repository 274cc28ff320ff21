"""The blocking calls that `LLM` and `Context` share, as tasks for the loop."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, cast

import numpy as np

from kvdecode.engine.generation import Generation
from kvdecode.engine.long_chats import encode_to_fit
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts, is_chat
from kvdecode.engine.reply import Chat
from kvdecode.engine.task import Forward, Logits
from kvdecode.errors import RequestError
from kvdecode.params import Message, Prompt, SamplingParams, parted
from kvdecode.results import Completion, Delta
from kvdecode.text.chat.messages import text_of
from kvdecode.text.grammar import Calling

CANCELLED = "The call was cancelled: the LLM was closed."


def request(
    prompts: Prompts,
    prompt: Prompt,
    params: SamplingParams | None,
    settings: Mapping[str, Any],
    outbox: deque[Delta],
    *,
    streaming: bool,
) -> Generation:
    """Check the arguments of a public call, and make its task."""
    params, given = parted(params, settings)
    tools, template_args = given.get("tools"), given.get("template_args")
    choice, parallel = given.get("tool_choice"), given.get("parallel_tool_calls")
    is_open = given.get("continue_final_message")
    chat = None
    if is_chat(prompt) or choice not in (None, "none"):
        prompts.check_takes_ids()
        chat = Chat(Calling.read(prompts.tokenizer, tools, choice, parallel))
    ids, head = encode_to_fit(prompts, prompt, params, tools, template_args, is_open)
    if chat and is_open:
        chat = Chat(chat.calling, text_of(cast(Sequence[Message], prompt)[-1]))
    sequence = TokenSequence(ids, prompts.namespace(params))
    return Generation(prompts, sequence, params, outbox, streaming=streaming, chat=chat, head=head)


def by_beginning(tasks: list[Generation], page_tokens: int) -> list[Generation]:
    """Those that share pages follow one another, so that no others push the pages out of the cache
    in between. Otherwise they keep their order.
    """
    places: dict[object, int] = {}

    def key(task: Generation) -> tuple[int, list[int]]:
        tokens = task.sequence.tokens
        pages = tokens[: len(tokens) - len(tokens) % page_tokens]
        first = (task.sequence.namespace, *pages[:page_tokens]) if pages else task
        return places.setdefault(first, len(places)), pages

    return sorted(tasks, key=key)


def explain_silence(prompts: Prompts, prompt: Prompt, completion: Completion) -> str | None:
    """Why a chat model that was given bare text wrote nothing, to be followed by the cure."""
    if not (isinstance(prompt, str) and prompts.tokenizer.templates) or completion.text.strip():
        return None
    if prompts.eos_ids.isdisjoint(completion.token_ids[-1:]):
        return None
    return (
        "The model ended at once. It is a chat model, and takes bare text for a document that is "
        "already complete, not for a question."
    )


def read(loop: Loop, tasks: list[Forward]) -> None:
    loop.complete(tasks)
    if any(task.finish_reason == "cancelled" for task in tasks):
        raise RequestError(CANCELLED)


def logits(loop: Loop, sequence: TokenSequence, start: int) -> Logits:
    """Those after each of the sequence's tokens from `start` on, as [tokens, vocabulary]."""
    end = len(sequence.tokens)
    rows = np.empty((end - start, loop.runner.vocab_size), np.float32)

    def take(position: int, row: Logits) -> None:
        rows[position - start] = row

    if start < end:
        read(loop, [Forward(sequence, start, end, take)])
    return rows


def generate(loop: Loop, task: Generation) -> Completion:
    loop.complete([task])
    return cast(Completion, task.completion)


def deltas(
    loop: Loop, tasks: list[Generation], outbox: deque[Delta], *, raises: bool = True
) -> Generator[Delta, None, None]:
    """Submit tasks that post to one outbox, and yield what they post. Closing it cancels them.

    With `raises`, a task's error follows its last delta.
    """

    def run() -> Generator[Any, None, None]:
        unfinished = len(tasks)
        try:
            loop.add(tasks)
            yield None
            while unfinished:
                while not outbox:
                    loop.step_unless(outbox.__len__)
                delta = outbox.popleft()
                yield delta
                if delta.completion is not None:
                    unfinished -= 1
                    if raises and delta.completion.error is not None:
                        raise delta.completion.error
        finally:
            loop.cancel(tasks)

    # Started now, so that the tasks are queued at once and closing always reaches the `finally`.
    started = run()
    next(started)
    return started


def drain(outbox: deque[Delta], into: list[Delta] | None = None) -> list[Delta]:
    """Empty an outbox that other threads may be filling, or emptying too."""
    taken = [] if into is None else into
    with suppress(IndexError):  # In one native call, so that no Ctrl-C finds a delta in neither.
        taken.extend(map(deque.popleft, repeat(outbox)))
    return taken
