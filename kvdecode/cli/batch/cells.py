"""A cell's value as text, or as JSON, whichever format it came from."""

import base64
import json
import math
import re
from datetime import date, time

# UTF-8 cannot hold a surrogate, and some readers take the others for the end of a line.
_ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return _json(value) if isinstance(value, int | float | list | dict) else _spelled(value)


def json_line(fields: dict[str, object]) -> bytes:
    return f"{_ESCAPED.sub(lambda found: json.dumps(found[0])[1:-1], _json(fields))}\n".encode()


def finite(value: object) -> object:
    """JSON has no NaN, which data frames write for a missing value, and no infinity."""
    if isinstance(value, dict):
        return {name: finite(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [finite(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return as_text(value) or None
    return value


def _spelled(value: object) -> str:
    """Of a type that JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


_json = json.JSONEncoder(ensure_ascii=False, default=_spelled).encode
