"""The server as a Ray Serve application, with one engine in each replica."""

import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.integrations.extras import needs

with needs("ray"):
    from fastapi import FastAPI
    from ray import serve

    from kvdecode.integrations import ray_actors

from kvdecode.server import create_app

__all__ = ["application", "build"]

_SERVING = [name for name in inspect.signature(create_app).parameters if name != "llm"]
_TEXT = [
    "model",
    "name",
    "api_key",
    "calibration",
    "speculate",
    "revision",
    "variant",
    "tokenizer",
    "base",
]
_USUAL_BATCH = 64
_ANY_NUMBER = 1 << 20


def application(
    model: str | os.PathLike[str],
    *,
    concurrency: int | tuple[int, int] = 1,
    num_cpus: float = 1,
    num_gpus: float = 0,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> serve.Application:
    """For `serve.run`. `options` are arguments of `LLM` and of `create_app`.

    docs/scaling.md describes the others.
    """
    loading = {name: value for name, value in options.items() if name not in _SERVING}
    serving = {name: value for name, value in options.items() if name in _SERVING}
    serving.setdefault("name", os.fspath(model))
    serving.setdefault("api_key", os.environ.get("KVDECODE_API_KEY") or None)
    least, most = ray_actors.check(concurrency, num_cpus, num_gpus, loading)

    def start() -> FastAPI:
        return create_app(ray_actors.load(model, loading), **serving)

    # Ray's own limit is 5 requests, which would starve the batch. The app bounds its queue itself.
    settings = {"name": "kvdecode", "max_ongoing_requests": _ANY_NUMBER, **(ray_options or {})}
    if settings.keys().isdisjoint(("num_replicas", "autoscaling_config")):
        settings |= _replicas(least, most, loading.get("max_batch") or _USUAL_BATCH)
    resources = {"num_cpus": num_cpus, "num_gpus": num_gpus}
    settings["ray_actor_options"] = resources | settings.get("ray_actor_options", {})
    return serve.deployment(**settings)(serve.ingress(start)()).bind()


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """`application`, for the command `serve run` and for Ray Serve's configuration files."""
    if "model" not in arguments:
        raise RequestError("Name the model with the argument model=MODEL.")
    return application(**{name: _typed(name, value) for name, value in arguments.items()})


def _replicas(least: int, most: int, max_batch: int) -> dict[str, Any]:
    if least == most:
        return {"num_replicas": least}
    # A replica takes a while to start, so it is added before the batches are full.
    scaling = {"min_replicas": least, "max_replicas": most}
    return {"autoscaling_config": scaling | {"target_ongoing_requests": max_batch / 2}}


def _typed(name: str, value: Any) -> Any:
    """On the command line, every value is text."""
    if isinstance(value, str) and name not in _TEXT:
        with suppress(ValueError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value
