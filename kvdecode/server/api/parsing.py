"""From a request's bytes to a checked model, within limits."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from kvdecode.server.api.fields import UNSUPPORTED
from kvdecode.server.errors import ApiError
from kvdecode.server.json_output import encode

_MAX_DEPTH = 64
_MAX_CONTAINERS = 50_000
_MAX_SCHEMA = 128 * 1024
_CURES = {
    "web_search.*": 'The server runs no tools: remove it (in Codex, web_search = "disabled")',
    "item_reference": "The server keeps no items: send each whole, and set store to false",
    "(input_)?(image|audio|video|file|document)(_url)?": "Only text is: leave it out",
}
"""By the type of a tool, an item or a block."""

M = TypeVar("M", bound=BaseModel)


def parse(body: bytes, model: type[M]) -> M:
    _check_containers(body)
    try:
        # Unlike the standard library's, this parser refuses lone surrogates.
        value = from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_depth(value)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error, value) from None


def check_size(param: str, value: object) -> None:
    try:
        size = len(encode(value))
    except ValueError:
        raise ApiError(400, f"{param} holds a number that is too large.", param=param) from None
    if size > _MAX_SCHEMA:
        message = f"{param} takes {size} bytes as JSON, and the limit is {_MAX_SCHEMA}. Shorten it."
        raise ApiError(400, message, param=param)


def _check_containers(body: bytes) -> None:
    """Counted before parsing, which holds the GIL, and would take a second to make a million."""
    if body.count(b"[") + body.count(b"{") <= _MAX_CONTAINERS:
        return
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
    outside_strings = b"".join(pieces[::2])
    if outside_strings.count(b"[") + outside_strings.count(b"{") > _MAX_CONTAINERS:
        raise ApiError(400, f"The body has over {_MAX_CONTAINERS} objects and arrays. Send fewer.")


def _check_depth(value: object) -> None:
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        level = [
            item
            for outer in level
            for item in (outer.values() if type(outer) is dict else outer)
            if type(item) in (dict, list)
        ]
        if not level:
            return
    raise ApiError(400, f"The body nests over {_MAX_DEPTH} levels deep. Flatten it.")


def _explain(error: ValidationError, value: object) -> ApiError:
    """A union fails once for each of its members. The one that got furthest is the one meant."""
    if error.error_count() > 1000:
        return ApiError(400, f"The body has {error.error_count()} wrong values. Check its types.")
    problems = error.errors(include_url=False, include_input=False)
    paths = [_place(value, problem) for problem in problems]
    path = max((path for path in paths if path[:1] == paths[0][:1]), key=len)
    here = [problem for problem, own in zip(problems, paths, strict=True) if own == path]
    param = "".join(path).removeprefix(".")[:200]
    if here[0]["type"] == UNSUPPORTED:
        return ApiError(400, f"{param} {here[0]['msg']}.", param=param, code=UNSUPPORTED)
    if here[0]["type"] == "union_tag_invalid":
        tag, tags = here[0]["ctx"]["tag"], here[0]["ctx"]["expected_tags"]
        cures = (cure for pattern, cure in _CURES.items() if re.fullmatch(pattern, tag))
        cure = next(cures, f"Remove it. The supported types are {tags}")
        message = f"{param} is {tag!r:.80}, which is not supported. {cure}."
        return ApiError(400, message, param=param, code=UNSUPPORTED)
    reasons = "; or ".join(dict.fromkeys(problem["msg"][:200] for problem in here))
    return ApiError(400, f"{param or 'The body'}: {reasons}.", param=param or None)


def _place(value: object, problem: ErrorDetails) -> list[str]:
    kind, location = problem["type"], problem["loc"]
    if kind == UNSUPPORTED:
        return _path(value, (*location, problem["ctx"]["field"]), True)
    if kind.startswith("union_tag"):
        return _path(value, (*location, "type"), True)
    return _path(value, location, kind == "missing")


def _path(value: Any, location: Sequence[str | int], missing: bool) -> list[str]:
    """The steps of a location that are in the value. The others name members of unions."""
    path = []
    for step in location[: -1 if missing else None]:
        if isinstance(value, list) and isinstance(step, int):
            path.append(f"[{step}]")
        elif isinstance(value, dict) and step in value:
            path.append(f".{step}")
        else:
            continue
        value = value[step]
    return [*path, f".{location[-1]}"] if missing else path
