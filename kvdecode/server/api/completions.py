"""/v1/completions."""

from dataclasses import dataclass
from typing import Any, cast

from kvdecode.engine.generation import Generation
from kvdecode.params import Prompt
from kvdecode.results import Completion, Delta
from kvdecode.server.api.answer import Answer, Choices, Kind
from kvdecode.server.api.logprobs import Columns
from kvdecode.server.api.sampling_params import params_of, response_schema
from kvdecode.server.api.schemas import MAX_CHOICES, CompletionBody
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError

_KIND = Kind("cmpl", "text_completion", "text_completion")


@dataclass
class _TextChoice:
    index: int
    task: Generation
    echo: str | None
    """The prompt's text, until it has been sent."""
    columns: Columns | None
    has_text: bool

    def chunks(self, delta: Delta) -> list[dict[str, Any]]:
        chunk = self.whole(delta)
        empty = self.has_text and not (chunk["text"] or chunk["logprobs"] or delta.finish_reason)
        return [] if empty else [chunk]

    def whole(self, delta: Delta) -> dict[str, Any]:
        echo, self.echo = self.echo, None
        if self.columns and echo is not None:
            scores = cast(Completion, delta.completion).prompt_logprobs or []
            self.columns.add_prompt(echo, self.task.sequence.tokens[0], scores)
        choice = {
            "index": self.index,
            "text": echo + delta.text if echo else delta.text,
            "logprobs": self.columns and self.columns.take(delta.logprobs or []),
            "finish_reason": delta.finish_reason,
        }
        return choice if self.has_text else choice | {"token_ids": delta.token_ids}


def create_completion(order: Order, body: CompletionBody) -> Answer:
    given, n = _prompts_of(body), body.n or 1
    prompts, scores = order.llm.engine.prompts, body.logprobs if body.echo else None
    params = params_of(
        order, body, n, response_schema(body), logprobs=body.logprobs, prompt_logprobs=scores
    )
    # The prompt's logprobs come first in the answer, but last from the engine.
    streams = bool(body.stream) and scores is None
    tasks = order.tasks(given, params, {}, n, streams)
    choices: list[_TextChoice] = []
    for number, prompt in enumerate(given):
        own, echo = tasks[number * n : (number + 1) * n], None
        if body.echo:
            ids = own[0].sequence.tokens
            echo = prompt if isinstance(prompt, str) else order.llm.detokenize(ids)
        for task in own:
            columns = None if body.logprobs is None else Columns(prompts.tokenizer)
            choices.append(_TextChoice(len(choices), task, echo, columns, prompts.has_text))
    return Choices(_KIND, body, order.model, choices)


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
