"""JSON on its way out."""

import json
from collections.abc import Mapping

from starlette.responses import Response

# ASCII only, because some clients split an event stream at Unicode's line separators too.
encode = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, media_type="application/json")


def event(value: object) -> str:
    return f"data: {encode(value)}\n\n"
