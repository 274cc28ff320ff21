"""How `doctor` and `inspect` print what they found: as labelled lines, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option, echo

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def show_json(facts: Mapping[str, Any]) -> None:
    echo(json.dumps(facts, indent=2, allow_nan=False))


def show_lines(facts: Mapping[str, str | Sequence[str]]) -> None:
    """Each label once, with its lines beside it. A label with no lines is left out."""
    width = max(map(len, facts)) + 2
    for label, lines in facts.items():
        for index, line in enumerate([lines] if isinstance(lines, str) else lines):
            text = (label if index == 0 else "").ljust(width) + line
            echo(text.encode(errors="backslashreplace"))


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
