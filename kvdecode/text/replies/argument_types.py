"""What a tool's schema says of its arguments' types, for notations that do not show them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from kvdecode.text.replies.notations import value
from kvdecode.text.replies.scanner import MalformedError, read_whole

Schema: TypeAlias = Mapping[str, Any]

_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "required", "properties"),
    *("additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", "multipleOf", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
_MOST_STEPS = 256


def says_only(schema: Schema, *keywords: str) -> bool:
    """Whether it asserts nothing but through these."""
    return _ASSERTIONS.intersection(schema) <= {*keywords}


def options(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, through references, unions and lists of types."""
    found: list[Schema] = []
    waiting, steps = [schema], 0
    while waiting:
        each, steps = waiting.pop(), steps + 1
        if not isinstance(each, Mapping):
            found += [] if each is False else [{}]
        elif steps > _MOST_STEPS:  # References can go round in a circle.
            found.append(each)
        elif says_only(each, "$ref") and (target := _target(each.get("$ref"), root)) is not None:
            waiting.append(target)
        elif says_only(each, "anyOf") and isinstance(each.get("anyOf"), list):
            waiting += each["anyOf"]
        elif isinstance(each.get("type"), list):
            waiting += [{**each, "type": kind} for kind in each["type"]]
        else:
            found.append(each)
    return found


def listed_values(option: Schema) -> list[Any] | None:
    """The values that it allows, if it does no more than to list them."""
    if says_only(option, "type", "const") and "const" in option:
        values = [option["const"]]
    elif says_only(option, "type", "enum") and isinstance(option.get("enum"), list):
        values = option["enum"]
    else:
        return None
    return [each for each in values if _has_type(each, option)]


def is_text(option: Schema) -> bool:
    """Whether it is a string with at most a length, so that a grammar needs no quotes for it."""
    least, most = option.get("minLength", 0), option.get("maxLength", 2**53)
    return (
        option.get("type") == "string"
        and says_only(option, "type", "minLength", "maxLength")
        and type(least) is type(most) is int
        and 0 <= least <= most > 0
    )


def typed(text: str, key: str, function: Schema) -> Any:
    """The argument `key` of a call. It stays `text` unless that spells a value of its type."""
    root = function.get("parameters")
    allowed = [
        option
        for whole in (options(root, root) if isinstance(root, Mapping) else ())
        for option in options(_property(whole, key), root or {})
    ]
    try:
        found = read_whole(text, value)
    except MalformedError:
        return text
    if isinstance(found, str):
        unquoted = any(is_text(each) or text in (listed_values(each) or ()) for each in allowed)
        return found if allowed and not unquoted and text.startswith('"') else text
    if isinstance(found, float) and found.is_integer():
        found = int(found) if any(each.get("type") == "integer" for each in allowed) else found
    for option in allowed:
        values = listed_values(option)
        if _has_type(found, option) and (values is None or found in values):
            return found
    kinds = [option for option in allowed if "type" in option]
    return found if any(_has_type(found, option) for option in kinds) else text


def _property(whole: Schema, key: str) -> object:
    listed, others = whole.get("properties"), whole.get("additionalProperties")
    if isinstance(listed, Mapping) and key in listed:
        return listed[key]
    return others if isinstance(others, Mapping) else False


def _has_type(found: object, option: Schema) -> bool:
    kind = _TYPES.get(type(found))
    return option.get("type", kind) in (kind, "number" if kind == "integer" else kind)


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: object = root
    for step in reference.split("/")[1:]:
        found = found.get(step) if isinstance(found, Mapping) else None
    return found
