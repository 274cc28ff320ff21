"""A JSON Schema as llguidance should get it, so that it can pass over nothing in silence."""

import json
from difflib import get_close_matches
from itertools import combinations
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text.grammar.alternatives import Prover, values_of
from kvdecode.text.grammar.references import (
    APPLICATORS,
    DEFINITIONS,
    NAMED,
    SchemaReference,
    linked,
)
from kvdecode.text.grammar.string_patterns import BUILT_IN, patterns_of

_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_KEYWORDS = APPLICATORS | NAMED | DEFINITIONS | _ASSERTIONS
_REWRITTEN = {"pattern", "format", "nullable", "propertyNames", "uniqueItems"}
_COMBINERS = ("allOf", "anyOf", "oneOf")
# `$schema` is dropped with these, because naming an old draft would turn newer keywords off.
_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "discriminator", "$id", "id", "$anchor"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
}

_MOST_PARTS = 20_000
_MOST_SET_VALUES = 8
"""Every subset of them is spelt out."""
_EXACT = 2**53
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}

# One line, as `json.dumps` writes it. With free whitespace, a model can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_rule(schema: dict[str, Any], name: str) -> str:
    """The body of a Lark rule for the schema, which errors call `name`."""
    try:
        return "%json " + json.dumps(_Rewriter().document(schema, name) | {"x-guidance": _LAYOUT})
    except RecursionError:
        raise RequestError(f"{name} nests too deeply. Flatten it with $defs.") from None


class _Rewriter:
    """Leaves out annotations, and says in llguidance's keywords what it has no keyword for."""

    def __init__(self) -> None:
        self._prover, self._parts = Prover(), 0
        self._names: dict[tuple[int, frozenset[str]], str] = {}
        self._referred: list[tuple[str, SchemaReference, frozenset[str]]] = []

    def document(self, schema: dict[str, Any], name: str) -> dict[str, Any]:
        root = linked(schema, name)
        enforced: dict[str, Any] = self._enforced(root, name)
        definitions = {}
        for key, reference, tags in self._referred:  # It grows meanwhile.
            definitions[key] = self._enforced(reference.target, reference.where, tags)
        return enforced | {"$defs": definitions} if definitions else enforced

    def _enforced(self, schema: Any, where: str, tags: frozenset[str] = frozenset()) -> Any:
        """A value of the wrong type is left for llguidance to refuse.

        `tags` are the discriminators of the unions that it is in. One with a default is not
        `required`, but a reader cannot choose the alternative without it.
        """
        if isinstance(schema, list):
            return [self._enforced(inner, f"{where}/{i}", tags) for i, inner in enumerate(schema)]
        if not isinstance(schema, dict):
            return schema
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:
                tags |= {tag}
        schema = _as_subsets(_with_named_keys(schema, where), where)
        self._parts += 2**_MOST_SET_VALUES if schema.get("uniqueItems") else 1
        if self._parts > _MOST_PARTS:
            raise RequestError(f"{where.partition('/')[0]} is too large. Simplify it.")
        kept = self._keywords(schema, where, tags)

        if isinstance(properties := kept.get("properties"), dict):
            required = kept.get("required", [])
            if isinstance(required, list) and (unlisted := tags & properties.keys()):
                kept["required"] = required + sorted(t for t in unlisted if t not in required)
        if schema.get("format") in BUILT_IN:
            kept["format"] = schema["format"]
        for pattern in patterns_of(schema, where):
            _add(kept, "pattern", pattern)
        if "not" in schema:
            _add(kept, "enum", [])
        alternatives = schema.get("oneOf")
        if isinstance(alternatives, list) and self._prover.exclusive(alternatives, tags):
            _add(kept, "anyOf", kept.pop("oneOf"))
        return {"anyOf": [kept, {"type": "null"}]} if schema.get("nullable") is True else kept

    def _keywords(self, schema: dict[str, Any], where: str, tags: frozenset[str]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            place = f"{where}/{key}"
            if key in _REWRITTEN or key in DEFINITIONS or _says_nothing(key, value):
                continue
            if key == "not" and value == {}:  # It is zod's `never`.
                continue
            if key == "$ref":
                kept[key] = f"#/$defs/{self._name(value, tags)}"
            elif key in APPLICATORS:
                kept[key] = self._enforced(value, place, tags if key in _COMBINERS else frozenset())
            elif key in NAMED and isinstance(value, dict):
                kept[key] = {k: self._enforced(inner, f"{place}/{k}") for k, inner in value.items()}
            elif key in _BOUNDS and type(value) in (int, float) and value * _BOUNDS[key] > _EXACT:
                kept[key] = _EXACT * _BOUNDS[key]  # That of an int64, say. Narrower is still valid.
            elif key in _KEYWORDS:
                _check_numbers(value, place)
                kept[key] = value
            else:
                close = get_close_matches(key[:60], _KEYWORDS, 1, 0.85)
                cure = f"Did you mean {close[0]!r}?" if close else "Remove it."
                raise _refusal(where, key, cure)
        return kept

    def _name(self, reference: SchemaReference, tags: frozenset[str]) -> str:
        key = id(reference.target), tags
        if key not in self._names:
            own = "".join(filter(str.isalnum, reference.where.rpartition("/")[2][:60]))
            self._names[key] = f"{own.encode('ascii', 'ignore').decode()}-{len(self._names)}"
            self._referred.append((self._names[key], reference, tags))
        return self._names[key]


def _says_nothing(key: str, value: object) -> bool:
    return key in _ANNOTATIONS or (key.startswith("x-") and key != "x-guidance")


def _add(schema: dict[str, Any], key: str, value: object) -> None:
    if key not in schema:
        schema[key] = value
    elif isinstance(parts := schema.setdefault("allOf", []), list):
        parts.append({key: value})


def _plain(schema: Any) -> dict[str, Any] | None:
    """What it asserts, through a reference."""
    for _ in range(2):
        if not isinstance(schema, dict):
            return {} if schema is True else None
        asserted = {k: v for k, v in schema.items() if not _says_nothing(k, v)}
        if asserted.keys() != {"$ref"}:
            return asserted
        schema = asserted["$ref"].target
    return None


def _with_named_keys(schema: dict[str, Any], where: str) -> dict[str, Any]:
    """`propertyNames` as the properties, or their pattern."""
    names = _plain(schema.get("propertyNames", True))
    if names is not None and names.pop("type", "string") == "string":
        if not names:
            return schema
        rest = SchemaReference(
            schema.get("additionalProperties", True), f"{where}/additionalProperties"
        )
        value = {"$ref": rest}
        closed = schema | {"additionalProperties": False}
        if NAMED.isdisjoint(schema):
            if names.keys() in ({"enum"}, {"const"}):
                keys = (key for key in values_of(names) or () if isinstance(key, str))
                return closed | {"properties": dict.fromkeys(keys, value)}
            if pattern := _key_pattern(names, f"{where}/propertyNames"):
                return closed | {"patternProperties": {pattern: value}}
    raise _refusal(
        where, "propertyNames", "Give it only an enum, a pattern or lengths, and no properties."
    )


def _key_pattern(names: dict[str, Any], where: str) -> str | None:
    if names.keys() <= {"minLength", "maxLength"} and all(type(n) is int for n in names.values()):
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    if not names.keys() <= {"pattern", "format"} or names.get("format") in BUILT_IN:
        return None
    patterns = patterns_of(names, where) or [r"^[\s\S]*$"]
    if "pattern" in names and names.get("format") == "uuid":  # zod's pattern is the narrower.
        patterns.pop()
    return patterns[0] if len(patterns) == 1 else None


def _as_subsets(schema: dict[str, Any], where: str) -> dict[str, Any]:
    """`uniqueItems` as a list of the arrays that have it. A grammar cannot remember items."""
    if schema.get("uniqueItems", False) is False or schema.get("maxItems") in (0, 1):
        return schema
    values = values_of(_plain(schema.get("items")) or {})
    is_plain = schema.get("type") == "array" and {"enum", "prefixItems"}.isdisjoint(schema)
    if not is_plain or values is None or len(values) > _MOST_SET_VALUES:
        cure = f"A set may hold only an enum of up to {_MOST_SET_VALUES} values. Make it a list."
        raise _refusal(where, "uniqueItems", cure)
    values = [value for i, value in enumerate(values) if value not in values[:i]]
    sizes = range(len(values) + 1)
    return schema | {"enum": [list(some) for size in sizes for some in combinations(values, size)]}


def _refusal(where: str, key: str, cure: str) -> RequestError:
    return RequestError(
        f"{where:.200} has the keyword {key!r:.60}, which cannot be enforced. {cure}"
    )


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
