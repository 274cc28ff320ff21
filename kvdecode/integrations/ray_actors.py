"""One engine for each Ray actor, fitted to the resources that Ray gave it."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import ray

from kvdecode.errors import RequestError
from kvdecode.integrations.llm_options import check_names
from kvdecode.llm import LLM
from kvdecode.params import is_whole


def check(
    concurrency: Any, num_cpus: float, num_gpus: float, loading: Mapping[str, Any]
) -> tuple[int, int]:
    """Refuse on the driver what would fail in every actor. Returns the least and most engines."""
    check_names(loading)
    if not (isinstance(num_cpus, int | float) and num_cpus >= 0):
        raise RequestError(f"num_cpus must be 0 or more, not {num_cpus!r}.")
    if not (isinstance(num_gpus, int | float) and 0 <= num_gpus <= 1):
        raise RequestError(
            f"num_gpus must be from 0 to 1, not {num_gpus!r}. An engine runs on one GPU, so use "
            "more engines for more of them."
        )
    if 0 < num_gpus < 1 and loading.get("kv_memory") is None:
        raise RequestError(
            "Engines that share a GPU need kv_memory, or the first takes all of its memory."
        )
    match (concurrency, concurrency) if is_whole(concurrency) else concurrency:
        case (least, most) if is_whole(least) and is_whole(most) and 1 <= least <= most:
            return int(least), int(most)
    raise RequestError(
        f"concurrency must be a number of engines, or (least, most), not {concurrency!r}."
    )


def load(model: str | os.PathLike[str], loading: Mapping[str, Any]) -> LLM:
    resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
    # Ray shows an actor only its own GPU, so that is "cuda".
    assigned = {
        "threads": max(int(resources.get("CPU", 0)), 1),
        "device": "cuda" if resources.get("GPU") else "cpu",
    }
    llm = LLM(model, **{**assigned, **loading})
    stats = llm.stats()
    # Ray keeps this in the actor's log.
    print(f"Loaded {model} with device={stats.device}, threads={stats.threads}", file=sys.stderr)
    return llm
