"""JSON on its way out. An iterator stands for an array that is made only as it is written."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice

from starlette.responses import Response

DONE = "data: [DONE]\n\n"
BATCH = 32
"""The items of an iterator that are in memory at once."""

_SLICE = 16 * 1024

# ASCII only, because some clients split an event stream at Unicode's line separators too.
encode = json.JSONEncoder(
    allow_nan=False, check_circular=False, separators=(",", ":"), default=list
).encode


def pieces(value: object) -> Iterator[str]:
    """What `encode` gives, a little at a time."""
    if isinstance(value, dict) and value:
        for i, (key, item) in enumerate(value.items()):
            yield f"{',' if i else '{'}{encode(key)}:"
            yield from pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield f"[{encode(islice(value, BATCH))[1:-1]}"
        while batch := list(islice(value, BATCH)):
            yield f",{encode(batch)[1:-1]}"
        yield "]"
    elif isinstance(value, str) and len(value) > _SLICE:
        yield '"'
        for start in range(0, len(value), _SLICE):
            yield encode(value[start : start + _SLICE])[1:-1]
        yield '"'
    else:
        yield encode(value)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, media_type="application/json")


def event(value: object) -> str:
    return f"data: {encode(value)}\n\n"


def named_event(value: Mapping[str, object]) -> str:
    return f"event: {value['type']}\n{event(value)}"
