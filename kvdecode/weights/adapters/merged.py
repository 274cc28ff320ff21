"""A base with an adapter added to it, in float32, as its rows are read."""

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from kvdecode.models.modules import Linear, LookupTable, Shape
from kvdecode.models.parts import Experts
from kvdecode.models.spec import EMBEDDING, HEAD, Spec
from kvdecode.weights.adapters.adapter import Adapter
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.formats import FP16, FP32, Format
from kvdecode.weights.interface import Weights, finite
from kvdecode.weights.rows import Array, Rows, slabs


class Merged(Conversion):
    """Implements `Weights`, from a base at `auto`.

    What is not float32 becomes fp16. That holds a bf16 weight with three bits to spare, whereas
    rounding the sum to bf16, or to a quantised base's grid, would give most weights back unchanged.
    """

    def __init__(
        self, base: Weights, adapter: Adapter, precision: str, *, rotates: bool = True
    ) -> None:
        self._base, self._adapter, self._rotates = base, adapter, rotates
        self._column_lengths = cache(self._measure_columns)
        self.spec, modules = adapter.spec, adapter.spec.modules
        packed = [name for name in modules if _is_mxfp4(self.spec, name)]
        changed = {_layer(name) for name in packed if adapter.changes(name)}
        self._kept = {name for name in packed if _layer(name) not in changed}
        if changed:
            self.spec = _without_mxfp4(self.spec)
        self._requested = precision
        own = "fp32" if base.precision == "fp32" else "fp16"
        self.precision = own if precision == "auto" else precision
        self._tied = self.spec.tied and self._head_is_embedding()
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        both = self._base.fingerprint() + self._adapter.fingerprint()
        return hashlib.sha256(both.encode()).hexdigest()

    def vector(self, name: str) -> Array:
        module = self.spec.modules[name]
        if stored := self._adapter.replaced.get(name):
            values = finite(stored.read(0, self.shapes[name][0]), stored).astype(np.float32)
            values += stored.at.less_one
        else:
            values = self._base.vector(name)
        update = self._adapter.updates.get(module.name)
        return values if update is None or update.bias is None else values + update.bias

    def _stored_format(self, name: str) -> Format:
        format = self._base.format(self._in_base(name))
        return format if name in self._kept or format == FP32 else FP16

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        if not self._adapter.changes(name):
            return self._base.rows(self._in_base(name), start, stop)
        values, module = self._summed(name, start, stop), self.spec.modules[name]
        update = self._adapter.updates.get(module.name)
        if update is not None and update.magnitudes is not None:
            if isinstance(module, LookupTable):
                magnitudes, lengths = update.magnitudes, self._column_lengths(name)
            else:
                magnitudes = update.magnitudes[start:stop, None]
                lengths = np.linalg.norm(values, axis=1, keepdims=True)
            values *= magnitudes / np.where(lengths == 0, 1, lengths)
        return Rows(FP32, finite(values, self._origin(name)))

    def _origin(self, name: str) -> str:
        return f"With the adapter, {name}"

    def _summed(self, name: str, start: int, stop: int) -> Array:
        adapter, module = self._adapter, self.spec.modules[name]
        values = np.zeros((stop - start, module.shape[1]), np.float32)
        if stored := adapter.replaced.get(name):
            values[:] = finite(stored.read(start, stop), stored)
        elif start < (end := min(stop, self._base.spec.modules[name].shape[0])):
            values[: end - start] = self._base.rows(self._in_base(name), start, end).floats()
        for token, row in adapter.tokens.get(name, {}).items():
            if start <= token < stop:
                values[token - start] = row
        if update := adapter.updates.get(module.name):
            values += update.rows(start, stop)
        return values

    def _measure_columns(self, name: str) -> Array:
        parts = (self._summed(name, *rows) for rows in slabs(*self.spec.modules[name].shape))
        lengths: Array = np.sqrt(sum(np.square(part).sum(axis=0, dtype=float) for part in parts))
        return lengths

    def _in_base(self, name: str) -> str:
        return name if name in self._base.shapes else EMBEDDING

    def _head_is_embedding(self) -> bool:
        if not (self._adapter.changes(HEAD) or self._adapter.changes(EMBEDDING)):
            return HEAD not in self._base.shapes
        read = self._stored_rows
        return all(
            np.array_equal(read(HEAD, *rows).floats(), read(EMBEDDING, *rows).floats())
            for rows in slabs(self.spec.vocab_size, self.spec.width)
        )


def merged_config(config: dict[str, Any], before: Spec, after: Spec) -> dict[str, Any] | None:
    """The base's config, if it must change to describe the merged model."""
    if before.modules == after.modules:
        return None
    config = deepcopy(config)
    text = config.get("text_config") or config
    text["vocab_size"] = after.vocab_size
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = after.vocab_size
    if not any(_is_mxfp4(after, name) for name in after.modules):
        config.pop("quantization_config", None)
    return config


def _is_mxfp4(spec: Spec, name: str) -> bool:
    module = spec.modules[name]
    return isinstance(module, Linear) and module.storage == "mxfp4" and name == module.weight


def _layer(name: str) -> str:
    return name.split(".")[1]


def _without_mxfp4(spec: Spec) -> Spec:
    """Its experts may have any format."""
    blocks = (
        replace(block, feed_forward=replace(block.feed_forward, storage="any"))
        if isinstance(block.feed_forward, Experts)
        else block
        for block in spec.blocks
    )
    return replace(spec, blocks=tuple(blocks))
