"""Shows that no value fits two of a `oneOf`'s alternatives, so that it is an `anyOf`."""

import math
from itertools import combinations
from typing import Any

_DEEPEST = 24
_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Prover:
    """One for a whole schema, since it limits the work. What it cannot show is False."""

    def __init__(self) -> None:
        self._steps_left = 200_000

    def exclusive(self, alternatives: list[Any], tags: frozenset[str]) -> bool:
        """An object that lists one of the `tags` among its properties is sure to have it."""
        return all(self._apart(*pair, tags, 0) for pair in combinations(alternatives, 2))

    def _apart(self, first: Any, second: Any, tags: frozenset[str], depth: int) -> bool:
        self._steps_left -= 1
        if first is False or second is False:
            return True
        if self._steps_left < 0 or depth > _DEEPEST or {type(first), type(second)} != {dict}:
            return False

        def apart(one: Any, other: Any) -> bool:
            return self._apart(one, other, tags, depth + 1)

        orders = (first, second), (second, first)
        for one, other in orders:
            if one.get("nullable") is True:
                return apart({"type": "null"}, other) and apart(one | {"nullable": False}, other)
        for one, other in orders:
            if "$ref" in one and apart(one["$ref"].target, other):
                return True
            if any(apart(part, other) for part in _listed(one, "allOf")):
                return True
            for parts in (_listed(one, "anyOf"), _listed(one, "oneOf")):
                if parts and all(apart(part, other) for part in parts):
                    return True

        ours, theirs = values_of(first), values_of(second)
        if ours is not None and theirs is not None:
            self._steps_left -= len(ours) * len(theirs) // 50
            return self._steps_left >= 0 and not any(value in theirs for value in ours)
        shared = _kinds(first) & _kinds(second)
        if shared == {"number"}:
            return _is_below(first, second) or _is_below(second, first)
        if shared == {"object"}:
            names = sorted(tags.intersection(_properties(first), _properties(second)))
            names += map(str, _listed(first, "required") + _listed(second, "required"))
            return any(
                self._apart(_field(first, name), _field(second, name), frozenset(), depth + 1)
                for name in dict.fromkeys(names)
            )
        return not shared


def values_of(schema: dict[str, Any]) -> list[Any] | None:
    """Those that it lists, if it does. It allows no other."""
    if "const" in schema:
        return [schema["const"]]
    if isinstance(values := schema.get("enum"), list):
        return values
    return [False, True] if schema.get("type") == "boolean" else None


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return value if isinstance(value := schema.get("properties"), dict) else {}


def _field(schema: dict[str, Any], name: str) -> Any:
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return _properties(schema).get(name, others)


def _kinds(schema: dict[str, Any]) -> set[str]:
    if (values := values_of(schema)) is not None:
        return {_KINDS[type(value)] for value in values}
    names = _listed(schema, "type") or ([schema["type"]] if "type" in schema else _KINDS.values())
    return {"number" if name == "integer" else str(name) for name in names}


def _is_below(low: dict[str, Any], high: dict[str, Any]) -> bool:
    def bound(schema: dict[str, Any], key: str) -> float:
        return schema[key] if type(schema.get(key)) in (int, float) else math.nan

    return any(
        bound(low, top) < bound(high, bottom)
        or (bound(low, top) == bound(high, bottom) and (top, bottom) != ("maximum", "minimum"))
        for top in ("maximum", "exclusiveMaximum")
        for bottom in ("minimum", "exclusiveMinimum")
    )
