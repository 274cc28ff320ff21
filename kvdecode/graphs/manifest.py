"""The versioned description of a runnable graph: all that the runtime needs to know of it."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from kvdecode.errors import ModelError

VERSION = 5
"""Raise this when the manifest, the custom ops or the packed weight layout changes."""

FILE_NAME = "manifest.json"
WEIGHTS_FILE = "weights.bin"

_KV_DTYPES = {"fp32", "fp16", "bf16", "int8"}
# Memory is sized by these before the graph can contradict them.
_BITS = {"layers": 12, "kv_heads": 12, "head_size": 12, "vocab_size": 31, "short_length": 31}


def plane_cells(head_size: int, kv_dtype: str) -> int:
    """The cells of one head's keys in a CPU page of 32 tokens. See csrc/kernels/attention.h."""
    return 32 * (head_size + -head_size % 16 + (4 if kv_dtype == "int8" else 0))


@dataclass(frozen=True)
class Manifest:
    """A graph for the `paged` runner.

    Its int32 inputs are `input_ids` and `position_ids` [tokens], `cumulative_lengths` [rows + 1],
    `past_lengths` [rows], `page_table` [rows, pages] and `logit_rows` [results]. Its output is
    `logits` [results, vocab_size]. Layer N reads `past.N` and writes `present.N`, one buffer.
    """

    graphs: dict[str, str]
    """The graph's file for each KV dtype that it supports. The first is the default."""
    precision: str
    fingerprint: str
    """Identifies the source checkpoint's values and config, wherever and however it is stored."""
    vocab_size: int
    max_length: int
    short_length: int | None
    """In a longer sequence, this is added to every position id. See `Spec.short_length`."""
    layers: int
    kv_heads: int
    head_size: int
    parameters: int
    weight_bytes: int
    """The bytes of weights that one decoding step reads."""
    form: Literal["paged", "shared"] = "paged"
    """A GPU graph is `shared` if its target is, or has no sound paged attention for the model."""
    capturable: bool = True
    """Whether a `shared` graph stays right in a session that captures steps."""

    def write(self, folder: Path) -> None:
        fields = {"version": VERSION, **asdict(self)}
        (folder / FILE_NAME).write_text(json.dumps(fields, indent=2), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}, not {VERSION}")
            for name, value in fields.items():
                if not _is_valid(name, value):
                    raise ValueError(f"it has no valid {name}")
            return cls(**fields)
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"{path} cannot be read: {error}. Delete {folder}.") from error


def _is_valid(name: str, value: Any) -> bool:
    if name == "graphs":
        known = isinstance(value, dict) and value and value.keys() <= _KV_DTYPES
        return bool(known) and all(re.fullmatch(r"[\w.-]+", file) for file in value.values())
    kind: Any = Manifest.__annotations__[name]
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if type(value) not in (get_args(kind) or [kind]):
        return False
    return type(value) is not int or 0 < value < 1 << _BITS.get(name, 63)


@dataclass(frozen=True, kw_only=True)
class GpuTarget:
    """Which GPU graph to build. Its manifest has one graph, under the key `dtype`.

    Layer N reads `past.N.key` and `past.N.value`, and writes `present.N.key` and `present.N.value`
    in place. Other inputs are int32, and `logits` is float32.

    paged   The inputs and output of `Manifest`. Caches are [pages, page tokens, KV heads, head].
    shared  `input_ids` and `position_ids` [batch, new], `last_positions` [batch], `capacity` [1]
            and `first_result` [1]. `logits` is [batch, new - first_result, vocab_size]. Caches are
            [batch, KV heads, capacity, head].
    """

    provider: Literal["cuda", "webgpu"]
    dtype: Literal["fp16", "bf16"]
    form: Literal["paged", "shared"]
    bounds: bool = False
    """The paged form also takes `attention_metadata`: the most that a row feeds, and holds."""
