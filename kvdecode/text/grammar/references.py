"""A schema's references, followed to the parts that they name."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from kvdecode.errors import RequestError

APPLICATORS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
APPLICATORS |= {"allOf", "anyOf", "oneOf"}
DEFINITIONS = {"$defs", "definitions"}
NAMED = {"properties", "patternProperties"}


@dataclass(frozen=True, eq=False)
class SchemaReference:
    target: Any
    where: str


def linked(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """A copy in which each `$ref` is a `Reference`."""
    root: dict[str, Any] = json.loads(json.dumps(schema))
    parts = list(_parts(root, name, root))
    anchors = {
        (id(base), f"#{part.get('$anchor')}" if "$anchor" in part else str(part["$id"])): part
        for part, _, base in parts
        if "$anchor" in part or "$id" in part
    }
    known = {id(part): where for part, where, _ in parts}
    for part, where, base in parts:
        if "$ref" in part:
            pointer = str(part["$ref"])
            target = anchors.get((id(base), pointer), _pointed(base, pointer))
            if not pointer.startswith("#") or not (id(target) in known or type(target) is bool):
                raise RequestError(
                    f"{where:.200} refers to {pointer!r:.80}. Only the schema's own parts can be "
                    'referred to: put it in $defs, and write "#/$defs/NAME".'
                )
            part["$ref"] = SchemaReference(target, known.get(id(target), where))
    return root


def _parts(schema: Any, where: str, base: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each subschema, its place, and the schema that its references start from."""
    if isinstance(schema, list):
        for i, inner in enumerate(schema):
            yield from _parts(inner, f"{where}/{i}", base)
    elif isinstance(schema, dict):
        if not str(schema.get("$id", "#")).startswith("#"):
            base = schema
        yield schema, where, base
        for key, value in schema.items():
            if key in APPLICATORS or key == "propertyNames":
                yield from _parts(value, f"{where}/{key}", base)
            elif key in NAMED | DEFINITIONS and isinstance(value, dict):
                for name, inner in value.items():
                    yield from _parts(inner, f"{where}/{key}/{name}", base)


def _pointed(part: Any, pointer: str) -> Any:
    start, *path = unquote(pointer).split("/")
    for step in path:
        try:
            key = step.replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return part if start == "#" else None
