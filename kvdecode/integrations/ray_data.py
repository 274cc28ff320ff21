"""A Ray Data stage that completes a column of prompts."""

# mypy: disable-error-code="import-untyped"

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.integrations.extras import needs
from kvdecode.params import Prompt, SamplingParams, combine
from kvdecode.results import Completion

with needs("ray"):
    import pyarrow as pa
    from ray.data import ActorPoolStrategy, Dataset

    from kvdecode.integrations import ray_actors

__all__ = ["generate"]

_FIELDS = {
    "text": pa.large_string(),
    "token_ids": pa.list_(pa.int32()),
    "prompt_tokens": pa.int32(),
    "finish_reason": pa.string(),
    "error": pa.string(),
}
_LOGPROB = [("token_id", pa.int32()), ("logprob", pa.float32())]
_LOGPROBS = pa.list_(pa.struct([*_LOGPROB, ("top", pa.list_(pa.struct(_LOGPROB)))]))
_OPTIONAL = ("logprobs", "prompt_logprobs")


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    params: SamplingParams | None = None,
    *,
    prompt_column: str = "prompt",
    params_column: str | None = None,
    prefix: str = "completion_",
    concurrency: int | tuple[int, int] = 1,
    num_cpus: float = 1,
    num_gpus: float = 0,
    batch_size: int = 256,
    ray_options: Mapping[str, Any] | None = None,
    **loading: Any,
) -> Dataset:
    """Add each row's completion to it. A bad row carries its error, and the rest finish.

    `loading` are arguments of `LLM`. docs/scaling.md describes the others.
    """
    least, most = ray_actors.check(concurrency, num_cpus, num_gpus, loading)
    params = combine(params, {})
    return dataset.map_batches(
        Generate,
        fn_constructor_args=(model, loading, params, prompt_column, params_column, prefix),
        compute=ActorPoolStrategy(min_size=least, max_size=most),
        batch_size=batch_size,
        batch_format="pyarrow",
        udf_modifying_row_count=False,  # So a later `limit` is applied before generating.
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        **(ray_options or {}),
    )


@dataclass(eq=False)
class Generate:
    """The actor. Ray shows this name in its plans and progress bars."""

    model: str | os.PathLike[str]
    loading: Mapping[str, Any]
    params: SamplingParams
    prompt_column: str
    params_column: str | None
    prefix: str

    def __post_init__(self) -> None:
        self._engine = ray_actors.load(self.model, self.loading).engine
        # Their types are stated, so that a batch in which all rows failed has them too.
        asked = [name for name in _OPTIONAL if getattr(self.params, name) is not None]
        self._fields = _FIELDS | dict.fromkeys(asked, _LOGPROBS)

    def __call__(self, batch: pa.Table) -> pa.Table:
        cells, requests = {}, {}
        for index, row in enumerate(self._rows(batch)):
            try:
                requests[index] = self._request(*row)
            except RequestError as error:
                cells[index] = _cells(error)
        indices = list(requests)
        for number, result in self._engine.complete(requests.values()):
            cells[indices[number]] = _cells(result)
        for name, kind in self._fields.items():
            column = pa.array([cells[index].get(name) for index in range(len(batch))], kind)
            batch = batch.append_column(self.prefix + name, column)
        return batch

    def _rows(self, batch: pa.Table) -> Iterator[tuple[Any, Any]]:
        """Each row's prompt and settings, unchecked."""
        for name in self._fields:
            if self.prefix + name in batch.column_names:
                raise RequestError(
                    f"The data already has a column {self.prefix + name!r}. Set another prefix."
                )
        prompts = _column(batch, self.prompt_column, "prompt_column")
        if self.params_column is None:
            return ((prompt, None) for prompt in prompts)
        return zip(prompts, _column(batch, self.params_column, "params_column"), strict=True)

    def _request(self, prompt: Any, settings: Any) -> tuple[Prompt, SamplingParams, Any]:
        if prompt is None:
            raise RequestError(f"The row's {self.prompt_column!r} is null.")
        if not isinstance(settings, dict | None):
            raise RequestError(
                f"The row's {self.params_column!r} must be a dict of parameters, not "
                f"{settings!r:.60}."
            )
        settings = _without_nulls(settings or {})
        for name in _OPTIONAL:
            if name in settings and name not in self._fields:
                raise RequestError(f"There is no column for {name}. Set it in params as well.")
        return _without_nulls(prompt), self.params, settings


def _column(batch: pa.Table, name: str, argument: str) -> list[Any]:
    if name not in batch.column_names:
        raise RequestError(
            f"The data has no column {name!r}. Set {argument} to one of: "
            f"{', '.join(batch.column_names)}."
        )
    return list(batch[name].to_pylist())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every dict in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _cells(result: Completion | Exception) -> dict[str, Any]:
    if isinstance(result, Completion):
        result = result.error or result
    if isinstance(result, Exception):
        message = f"{type(result).__name__}: {result}".encode(errors="backslashreplace").decode()
        return {"finish_reason": "error", "error": message}
    cells = {name: getattr(result, name) for name in _FIELDS}
    for name in _OPTIONAL:
        if (entries := getattr(result, name)) is not None:
            cells[name] = [(e.token_id, e.logprob, list(e.top.items())) for e in entries]
    return cells
