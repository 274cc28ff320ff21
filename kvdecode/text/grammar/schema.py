"""A JSON Schema as llguidance should get it, so that it can pass over nothing in silence."""

import json
from difflib import get_close_matches
from typing import Any

from kvdecode.errors import RequestError

_APPLICATORS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_APPLICATORS |= {"allOf", "anyOf", "oneOf"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANCHORS = {"$id", "$anchor"}
_KEYWORDS = _APPLICATORS | _NAMED | _ASSERTIONS | _ANCHORS
# `$schema` is dropped with these, because naming an old draft would turn newer keywords off.
_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
}

_EXACT = 2**53
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

# One line, as `json.dumps` writes it. With free whitespace, a model can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_rule(schema: dict[str, Any], name: str) -> str:
    """The body of a Lark rule for the schema, which errors call `name`."""
    try:
        return "%json " + json.dumps(_enforced(schema, name) | {"x-guidance": _LAYOUT})
    except RecursionError:
        raise RequestError(f"{name} nests too deeply. Flatten it with $defs.") from None


def _enforced(schema: Any, where: str) -> Any:
    """Without its annotations. A value of the wrong type is left for llguidance to refuse."""
    if isinstance(schema, list):
        return [_enforced(inner, f"{where}/{i}") for i, inner in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _APPLICATORS:
            kept[key] = _enforced(value, f"{where}/{key}")
        elif key in _NAMED and isinstance(value, dict):
            kept[key] = {k: _enforced(inner, f"{where}/{key}/{k}") for k, inner in value.items()}
        elif key in _BOUNDS and type(value) in (int, float) and value * _BOUNDS[key] > _EXACT:
            kept[key] = _EXACT * _BOUNDS[key]  # That of an int64, say. Narrower is still valid.
        elif key in _KEYWORDS:
            _check_numbers(value, f"{where}/{key}")
            kept[key] = value
        elif not _says_nothing(key, value):
            close = get_close_matches(key[:60], _KEYWORDS, 1, 0.85)
            raise RequestError(
                f"{where:.200} has the keyword {key!r:.60}, which cannot be enforced. "
                + (f"Did you mean {close[0]!r}?" if close else "Remove it.")
            )
    if isinstance(target := kept.get("$ref"), str) and not _is_definition(target):
        raise RequestError(
            f"{where:.200} refers to {target!r:.80}. Only the schema's own parts can be referred "
            'to: put it in $defs, and write "#/$defs/NAME".'
        )
    return kept


def _says_nothing(key: str, value: object) -> bool:
    if key in ("uniqueItems", "nullable"):
        return value is False
    if key == "propertyNames":
        return value in (True, {}, {"type": "string"})
    return key in _ANNOTATIONS or (key.startswith("x-") and key != "x-guidance")


def _is_definition(target: str) -> bool:
    """Whether a reference stays among the subschemas that are checked here."""
    document, *path = target.split("/")
    return document.startswith("#") and (not path or path[0] in _NAMED | _APPLICATORS)


def _check_numbers(value: object, where: str) -> None:
    """llguidance holds numbers as doubles, and would write a neighbour of a long integer."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_numbers(inner, where)
    elif isinstance(value, int) and abs(value) > _EXACT:
        raise RequestError(
            f"{where:.200} has an integer beyond 2**53, which cannot be matched exactly. Make it "
            "a string, or lower it."
        )
