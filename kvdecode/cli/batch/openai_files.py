"""OpenAI's Batch files. The server's own code reads each body and writes each response."""

import asyncio
import json
import secrets
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, cast

from kvdecode.cli.batch.cells import json_line
from kvdecode.cli.batch.output import Output
from kvdecode.cli.batch.rows import Defaults, InputRow
from kvdecode.cli.batch.seeds import DiskCounter
from kvdecode.cli.batch.window import WINDOW_BATCHES
from kvdecode.engine.generation import Generation
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.llm import LLM
from kvdecode.params import CONSTRAINTS, Prompt, SamplingParams
from kvdecode.results import Completion, Delta
from kvdecode.server.api import chat, completions, schemas
from kvdecode.server.api.answer import Answer, failure_of
from kvdecode.server.api.parsing import parse
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError, as_api_error
from kvdecode.server.limits.memory import Claim, Memory
from kvdecode.server.service import Prepare

Result: TypeAlias = tuple[InputRow, Completion | Exception, dict[str, Any]]
"""A row, what stands for it in the counts, and its line of the output."""

_ROUTES: dict[str, tuple[type[schemas.Choosing], Prepare[Any]]] = {
    "/v1/chat/completions": (schemas.ChatBody, chat.create_chat_completion),
    "/v1/completions": (schemas.CompletionBody, completions.create_completion),
}
_NO_LIMIT = 1 << 62


def checked(rows: Iterator[InputRow], ids: DiskCounter) -> Iterator[InputRow]:
    """A row that is not a request of this format holds its error."""
    for row in rows:
        fault = None if row.error else _fault(row.cells, ids)
        yield row if fault is None else replace(row, error=RequestError(fault))


def _fault(fields: dict[str, Any], ids: DiskCounter) -> str | None:
    name, url, body = map(fields.get, ("custom_id", "url", "body"))
    if not isinstance(name, str):
        return "custom_id must be a string."
    if ids.add(json.dumps(name)):
        return f"An earlier line has the custom_id {name!r:.80}. Give each its own."
    if fields.get("method") != "POST":
        return 'method must be "POST".'
    if not (isinstance(url, str) and url in _ROUTES):
        return f"url must be {' or '.join(_ROUTES)}, not {url!r:.80}."
    return None if isinstance(body, dict) else "body must be a JSON object."


@dataclass(frozen=True)
class _Order(Order):
    options: dict[str, Any]
    """The command's sampling options that the body does not have."""

    def tasks(
        self, prompts: Sequence[Prompt], params: SamplingParams, *rest: Any, **named: Any
    ) -> list[Generation]:
        options = self.options
        if any(getattr(params, name) is not None for name in CONSTRAINTS):
            options = {name: options[name] for name in options if name not in CONSTRAINTS}
        return super().tasks(prompts, replace(params, **options), *rest, **named)


class Requests:
    def __init__(self, llm: LLM, model: str, defaults: Defaults) -> None:
        self._llm, self._model, self._defaults = llm, model, defaults
        self._driver = llm.engine.async_driver()
        self._max_batch = llm.stats().max_batch
        self._running = asyncio.Semaphore(2 * self._max_batch)
        unset, given = asdict(SamplingParams()), asdict(replace(defaults.params, adapter=None))
        self._options = {name: value for name, value in given.items() if value != unset[name]}

    def complete(self, rows: Iterator[InputRow]) -> Generator[Result, None, None]:
        """In order, with a window of rows in hand."""
        with asyncio.Runner() as runner:
            events = runner.get_loop()
            window: deque[asyncio.Task[Result]] = deque()
            for row in rows:
                window.append(events.create_task(self._result(row)))
                if len(window) == WINDOW_BATCHES * self._max_batch:
                    yield events.run_until_complete(window.popleft())
            yield from map(events.run_until_complete, window)

    async def _result(self, row: InputRow) -> Result:
        line = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": row.cells.get("custom_id")}
        if row.error is not None:
            code = "invalid_request" if row.cells else "invalid_json_line"
            fault = {"code": code, "message": f"Line {row.line}: {row.error}"}
            return row, row.error, line | {"response": None, "error": fault}
        result: Completion | Exception
        try:
            async with self._running:
                status, (result, body) = 200, await self._respond(row)
        except (ApiError, KVDecodeError) as error:
            result = as_api_error(error)
            status, body = result.status, result.body()
        response = {"status_code": status, "request_id": secrets.token_hex(16), "body": body}
        return row, result, line | {"response": response, "error": None}

    async def _respond(self, row: InputRow) -> tuple[Completion, dict[str, Any]]:
        answer = self._prepare(row)
        deltas: list[Delta] = []
        with self._driver.running(answer.tasks) as feed:
            while feed.unfinished:
                deltas += await feed.take()
        for failure in filter(None, map(failure_of, deltas)):
            raise as_api_error(failure)
        choices = [cast(Completion, task.completion) for task in answer.tasks]
        longest = max(choices, key=lambda each: each.prompt_tokens + len(each.token_ids))
        is_cut = any(each.finish_reason == "length" for each in choices)
        summary = replace(longest, finish_reason="length" if is_cut else "stop")
        summary.logprobs = summary.prompt_logprobs = None
        return summary, json.loads("".join(answer.whole(deltas)))

    def _prepare(self, row: InputRow) -> Answer:
        shape, prepare = _ROUTES[row.cells["url"]]
        given = {name: value for name, value in row.cells["body"].items() if value is not None}
        options = self._options | ({} if row.seed is None else {"seed": row.seed})
        if "max_completion_tokens" in given:
            options.pop("max_tokens", None)
        options = {name: value for name, value in options.items() if name not in given}
        body = parse(json.dumps(row.cells["body"]).encode(), shape)
        if body.stream:
            raise ApiError(400, "A batch cannot stream. Remove stream.", param="stream")
        if isinstance(body, schemas.ChatBody):
            self._add_system(body.messages)
        adapter = self._adapter(given)
        claim = Claim(Memory(_NO_LIMIT, lambda: None))
        name = adapter if body.model == adapter and adapter else self._model
        order = _Order(self._llm, self._driver, name, adapter, b"", claim, options)
        return cast(Answer, prepare(order, body))

    def _add_system(self, messages: list[schemas.Message]) -> None:
        system = self._defaults.system
        if system is not None and messages[0].role not in ("system", "developer"):
            messages.insert(0, schemas.Message(role="system", content=system))

    def _adapter(self, body: Mapping[str, Any]) -> str | None:
        """Where there are adapters to name, a typo must not get the base."""
        name, default = body.get("model"), self._defaults.params.adapter
        if name in self._llm.adapters:
            return cast(str, name)
        if name not in (None, self._model) and set(self._llm.adapters) - {default}:
            names = ", ".join(map(repr, [self._model, *self._llm.adapters]))
            message = f"There is no model {name!r:.80} here. This run has {names}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return default


def write(journal: Output, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(json_line(record["output"]) for record in journal.records())
