"""From a body's fields to its `SamplingParams`."""

import dataclasses
from typing import Any

from kvdecode.params import CONSTRAINTS, SamplingParams
from kvdecode.server.api.fields import Object
from kvdecode.server.api.parsing import check_size
from kvdecode.server.api.schemas import Choosing, Sampled
from kvdecode.server.api.tasks import Order
from kvdecode.server.credentials import cache_scope
from kvdecode.server.errors import ApiError
from kvdecode.text import GenerationConfig

_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} & set(Sampled.model_fields)
"""The fields that a body shares with the library."""


def params_of(
    order: Order, body: Sampled, n: int, schema: Object | None, **more: Any
) -> SamplingParams:
    """`schema` is from the protocol's own field for a format."""
    config = order.llm.engine.prompts.config
    check_size("bad_words", body.bad_words)
    fields = {name: value for name in _NAMES if (value := getattr(body, name)) is not None}
    fields |= _constraint(body, schema)
    if isinstance(body, Choosing):
        fields["max_tokens"] = _max_tokens(body, config)
    if body.overflow == "shift":  # Nothing else would end it.
        length = order.llm.engine.prompts.max_length
        if (asked_for := fields.get("max_tokens")) is None or asked_for > length:
            fields["max_tokens"] = length
    fields["top_p"] = 1e-9 if body.top_p == 0 else body.top_p
    fields["cache_salt"] = cache_scope(order.caller, body.cache_salt)
    if body.logit_bias is not None:
        fields["logit_bias"] = {int(id_): bias for id_, bias in body.logit_bias.items()}
    if n > 1 and body.temperature is None:  # Greedy choices would all be the same.
        fields["temperature"] = config.sampling.get("temperature", 1.0)
    if body.top_k == -1:  # It lifts the model's limit, but does not ask to sample, as 0 would.
        asked = any(fields.get(name) is not None for name in ("temperature", "top_p", "min_p"))
        fields["top_k"] = 0 if asked or config.do_sample else None
    return SamplingParams(**fields, adapter=order.adapter, **more)


def response_schema(body: Choosing) -> Object | None:
    if (wanted := body.response_format) is None:
        return None
    given = None if wanted.json_schema is None else wanted.json_schema.schema_
    return schema_of("response_format", wanted.type, given)


def schema_of(param: str, kind: str, schema: Object | None) -> Object | None:
    """What a format of OpenAI's asks for."""
    if (kind == "json_schema") != (schema is not None):
        message = f'{param} needs a schema if its type is "json_schema", and none otherwise.'
        raise ApiError(400, message, param=param)
    return {"type": "object"} if kind == "json_object" else schema


def _constraint(body: Sampled, schema: Object | None) -> dict[str, Any]:
    """The one field of `SamplingParams` that gives the output a structure, if any does."""
    given = {name: value for name in CONSTRAINTS if (value := getattr(body, name)) is not None}
    if schema is not None:
        given["response_format"] = schema
    if len(given) > 1:
        raise ApiError(400, f"{' and '.join(given)} exclude each other. Give only one.")
    for name, value in given.items():
        check_size(name, value)
    return given if schema is None else {"json_schema": schema}


def _max_tokens(body: Choosing, config: GenerationConfig) -> int | None:
    older = body.max_tokens if "max_tokens" in body.model_fields_set else None
    if body.max_completion_tokens is None:
        if older is None and body.max_tokens and config.max_new_tokens:  # the protocol's default
            return min(body.max_tokens, config.max_new_tokens)
        return body.max_tokens
    if older not in (None, body.max_completion_tokens):
        message = "max_tokens and max_completion_tokens differ. Give only one."
        raise ApiError(400, message, param="max_tokens")
    return body.max_completion_tokens
