"""A Ray Data stage that completes a column of prompts."""

# mypy: disable-error-code="import-untyped"

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.integrations import batches
from kvdecode.integrations.extras import needs
from kvdecode.params import Prompt, SamplingParams, combine
from kvdecode.results import Completion

with needs("ray"):
    import pyarrow as pa
    from ray.data import ActorPoolStrategy, Dataset

    from kvdecode.integrations import placement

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
    placement.check(num_cpus, num_gpus, loading)
    least, most = placement.bounds(concurrency)
    job = _Job(combine(params, {}), prompt_column, params_column, prefix)
    return dataset.map_batches(
        Generate,
        fn_constructor_args=(model, loading, job),
        compute=ActorPoolStrategy(min_size=least, max_size=most),
        batch_size=batch_size,
        batch_format="pyarrow",
        udf_modifying_row_count=False,  # So a later `limit` is applied before generating.
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        **(ray_options or {}),
    )


@dataclass(frozen=True)
class _Job:
    params: SamplingParams
    prompt_column: str
    params_column: str | None
    prefix: str

    @property
    def fields(self) -> dict[str, pa.DataType]:
        """Their types are stated, so that a batch in which all rows failed has them too."""
        asked = [name for name in _OPTIONAL if getattr(self.params, name) is not None]
        return _FIELDS | dict.fromkeys(asked, _LOGPROBS)

    def rows(self, batch: pa.Table) -> Iterator[tuple[Any, Any]]:
        """Each row's prompt and settings, unchecked."""
        for name in self.fields:
            if self.prefix + name in batch.column_names:
                raise RequestError(
                    f"The data already has a column {self.prefix + name!r}. Set another prefix."
                )
        prompts = _column(batch, self.prompt_column, "prompt_column")
        if self.params_column is None:
            return ((prompt, None) for prompt in prompts)
        return zip(prompts, _column(batch, self.params_column, "params_column"), strict=True)

    def request(self, prompt: Any, settings: Any) -> tuple[Prompt, Mapping[str, Any]]:
        if prompt is None:
            raise RequestError(f"The row's {self.prompt_column!r} is null.")
        if not isinstance(settings, dict | None):
            raise RequestError(
                f"The row's {self.params_column!r} must be a dict of parameters, not "
                f"{settings!r:.60}."
            )
        settings = _without_nulls(settings or {})
        for name in _OPTIONAL:
            if name in settings and name not in self.fields:
                raise RequestError(f"There is no column for {name}. Set it in params as well.")
        return _without_nulls(prompt), settings


class Generate:
    """The actor. Ray shows this name in its plans and progress bars."""

    def __init__(
        self, model: str | os.PathLike[str], loading: Mapping[str, Any], job: _Job
    ) -> None:
        self._llm = placement.load(model, loading)
        self._job = job

    def __call__(self, batch: pa.Table) -> pa.Table:
        job = self._job
        results: dict[int, Completion | Exception] = {}
        requests = []
        for index, row in enumerate(job.rows(batch)):
            try:
                requests.append((index, *job.request(*row)))
            except RequestError as error:
                results[index] = error
        results.update(batches.complete(self._llm, job.params, requests))
        rows = [_cells(results[index]) for index in range(len(batch))]
        for name, kind in job.fields.items():
            cells = pa.array([row.get(name) for row in rows], kind)
            batch = batch.append_column(job.prefix + name, cells)
        return batch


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
    if isinstance(result, Exception):
        message = f"{type(result).__name__}: {result}".encode(errors="backslashreplace").decode()
        return {"finish_reason": "error", "error": message}
    cells = {name: getattr(result, name) for name in _FIELDS}
    for name in _OPTIONAL:
        if (entries := getattr(result, name)) is not None:
            cells[name] = [(e.token_id, e.logprob, list(e.top.items())) for e in entries]
    return cells
