"""From a body's fields to its `SamplingParams`."""

import dataclasses
from typing import Any

from kvdecode.params import CONSTRAINTS, SamplingParams
from kvdecode.server.api.parsing import check_size
from kvdecode.server.api.schemas import Sampled
from kvdecode.server.credentials import cache_scope
from kvdecode.server.errors import ApiError
from kvdecode.text import GenerationConfig

_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} & set(Sampled.model_fields)
"""The fields that a body shares with the library."""


def params_of(
    body: Sampled, config: GenerationConfig, caller: bytes, **more: Any
) -> SamplingParams:
    check_size("bad_words", body.bad_words)
    fields = {name: value for name in _NAMES if (value := getattr(body, name)) is not None}
    fields |= _constraint(body)
    fields["max_tokens"] = _max_tokens(body, config)
    fields["top_p"] = 1e-9 if body.top_p == 0 else body.top_p
    fields["cache_salt"] = cache_scope(caller, body.cache_salt)
    if body.logit_bias is not None:
        fields["logit_bias"] = {int(id_): bias for id_, bias in body.logit_bias.items()}
    if (body.n or 1) > 1 and body.temperature is None:  # Greedy choices would all be the same.
        fields["temperature"] = config.sampling.get("temperature", 1.0)
    return SamplingParams(**fields, **more)


def _constraint(body: Sampled) -> dict[str, Any]:
    """The one field of `SamplingParams` that gives the output a structure, if any does."""
    given = {name: value for name in CONSTRAINTS if (value := getattr(body, name)) is not None}
    if (schema := _schema_of_format(body)) is not None:
        given["response_format"] = schema
    if len(given) > 1:
        raise ApiError(400, f"{' and '.join(given)} exclude each other. Give only one.")
    for name, value in given.items():
        check_size(name, value)
    return given if schema is None else {"json_schema": schema}


def _schema_of_format(body: Sampled) -> dict[str, Any] | None:
    if (wanted := body.response_format) is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(
            400,
            'response_format needs a json_schema if its type is "json_schema", and none otherwise.',
            param="response_format",
        )
    if wanted.json_schema is not None:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _max_tokens(body: Sampled, config: GenerationConfig) -> int | None:
    older = body.max_tokens if "max_tokens" in body.model_fields_set else None
    if body.max_completion_tokens is None:
        if older is None and body.max_tokens and config.max_new_tokens:  # the protocol's default
            return min(body.max_tokens, config.max_new_tokens)
        return body.max_tokens
    if older not in (None, body.max_completion_tokens):
        message = "max_tokens and max_completion_tokens differ. Give only one."
        raise ApiError(400, message, param="max_tokens")
    return body.max_completion_tokens
