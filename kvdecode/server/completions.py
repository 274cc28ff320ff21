"""/v1/completions."""

from collections.abc import Iterator
from typing import Any, cast

from kvdecode.engine.generation import Generation
from kvdecode.errors import RequestError
from kvdecode.params import Prompt
from kvdecode.results import Completion, Delta
from kvdecode.server.answer import Answer, Kind
from kvdecode.server.errors import ApiError
from kvdecode.server.logprobs import Columns
from kvdecode.server.protocol import MAX_CHOICES, CompletionBody
from kvdecode.server.sampling import params_of
from kvdecode.server.tasks import Order, make_tasks

_KIND = Kind("cmpl", "text_completion", "text_completion")


class _TextChoice:
    def __init__(
        self,
        index: int,
        task: Generation,
        echo: str | None,
        columns: Columns | None,
        has_text: bool,
    ) -> None:
        self.task = task
        self._index = index
        self._echo = echo
        self._first_token = task.sequence.tokens[0]
        self._columns = columns
        self._has_text = has_text

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        chunk = self.whole(delta)
        empty = self._has_text and not (chunk["text"] or chunk["logprobs"] or delta.finish_reason)
        return [] if empty else [chunk]

    def whole(self, delta: Delta) -> dict[str, Any]:
        echo, self._echo = self._echo, None
        logprobs = None
        if self._columns is not None:
            if echo is not None:
                scores = cast(Completion, delta.completion).prompt_logprobs or []
                self._columns.add_prompt(echo, self._first_token, scores)
            self._columns.add(delta.logprobs or [])
            logprobs = self._columns.take()
        choice = {
            "index": self._index,
            "text": echo + delta.text if echo else delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        return choice if self._has_text else choice | {"token_ids": delta.token_ids}


def prepare(order: Order, body: CompletionBody) -> Answer:
    engine, given, n = order.engine, _prompts_of(body), body.n or 1
    prompts, scores = engine.llm._prompts, body.logprobs if body.echo else None
    params = params_of(
        body, prompts.config, order.caller, logprobs=body.logprobs, prompt_logprobs=scores
    )
    # The prompt's logprobs come first in the answer, but last from the engine.
    streams = bool(body.stream) and scores is None

    def firsts() -> Iterator[Generation]:
        for number, prompt in enumerate(given):
            try:
                yield engine._request(prompt, params, {}, streams)
            except RequestError as error:
                place = f"Prompt {number}: " if given[1:] else ""
                raise type(error)(f"{place}{error}") from None

    tasks, measure = make_tasks(firsts(), params, n, streams, order.claim)
    choices: list[_TextChoice] = []
    for number, prompt in enumerate(given):
        own, echo = tasks[number * n : (number + 1) * n], None
        if body.echo:
            ids = own[0].sequence.tokens
            echo = prompt if isinstance(prompt, str) else engine.llm.detokenize(ids)
        for task in own:
            columns = None if body.logprobs is None else Columns(prompts.tokenizer)
            choices.append(_TextChoice(len(choices), task, echo, columns, prompts.has_text))
    return Answer(_KIND, body, order.model, choices, measure)


def _prompts_of(body: CompletionBody) -> list[Prompt]:
    given: Any = body.prompt
    if given == []:
        raise ApiError(400, "prompt is an empty list. Give text or token ids.", param="prompt")
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    n = body.n or 1
    if len(prompts) * n > MAX_CHOICES:
        raise ApiError(
            400,
            f"{len(prompts)} prompts with n={n} make more than {MAX_CHOICES} choices. Split them.",
            param="prompt",
        )
    if body.best_of not in (None, n):
        raise ApiError(
            400,
            "best_of is supported only where it equals n. Ask for n choices with logprobs.",
            param="best_of",
            code="unsupported_parameter",
        )
    return prompts
