"""A family of models: how to read its config, and where its checkpoints keep each tensor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.models.config import Config
from kvdecode.models.modules import Linear, Shape, Taps
from kvdecode.models.spec import Spec


class Bare(str):
    """A stored module whose weight has no `.weight` in its name, and whose bias adds `_bias`."""


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a checkpoint keeps a canonical tensor, and in what form."""

    names: tuple[str, ...]
    """The names that the stored tensor may have, the usual one first. With a `*` in it, each
    expert has one of its own. Otherwise experts share one, whose first axis counts them."""
    shape: Shape
    """The stored tensor's shape."""
    experts: int
    transposed: bool
    first_row: int
    """Where this tensor's outputs start, when the stored one holds several."""
    run: int
    """So many of its outputs are stored together, and such runs start `period` rows apart."""
    period: int
    less_one: bool
    """The stored values are the canonical ones minus 1."""
    other: "Location | None" = None
    """Where other savers keep it."""

    def rows(self, start: int, stop: int) -> NDArray[np.int64]:
        """The stored outputs that hold a range of this tensor's, or of one expert's."""
        runs, within = np.divmod(np.arange(start, stop), self.run)
        rows: NDArray[np.int64] = self.first_row + runs * self.period + within
        return rows


@dataclass(frozen=True, kw_only=True)
class Family:
    classes: tuple[str, ...]
    """The values of `architectures` that generate text."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What transformers takes for keys that are absent."""
    read: Callable[[Config], Spec]
    modules: Mapping[str, str]
    """Canonical module to stored module, with `{}` for the layer's index.

    Modules that map to the same one are stacked in it, in the order of `Spec.shapes`.
    """
    other_modules: Mapping[str, str] = field(default_factory=dict)
    """Those that are stored in a second way too, as experts are: fused, or one by one."""
    other_prefixes: Mapping[str, str] = field(default_factory=dict)
    """A stored name that starts with a key may start with its value instead."""
    transposed: str | None = None
    """Matrices whose canonical names match this are stored [inputs, outputs]."""
    turns: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)
    """For the first of some stacked modules: how many turns they take, given their block."""
    norms_less_one: bool = False
    """A norm multiplies by 1 plus its stored weight."""
    heeds: tuple[str, ...] = ()
    """Settings that `read` deals with, and that any other family is refused for."""

    def locations(self, spec: Spec) -> dict[str, Location]:
        usual = self._locations(spec, self.modules)
        for name, other in self._locations(spec, self.other_modules).items():
            usual[name] = replace(usual[name], other=other)
        return usual

    def _locations(self, spec: Spec, table: Mapping[str, str]) -> dict[str, Location]:
        stacks: dict[str, list[str]] = {}
        for name, module in spec.modules.items():
            if pattern := table.get(re.sub(r"\d+", "{}", module.name)):
                suffix = name.removeprefix(module.name)
                if isinstance(pattern, Bare):
                    suffix = "_bias" * (suffix == ".bias")
                stored = pattern.format(*re.findall(r"\d+", module.name)) + suffix
                stacks.setdefault(stored, []).append(name)
        return {
            name: location
            for stored, names in stacks.items()
            for name, location in zip(names, self._stack(spec, stored, names), strict=True)
        }

    def _stack(self, spec: Spec, stored: str, names: list[str]) -> list[Location]:
        first = spec.modules[names[0]]
        experts = first.experts if isinstance(first, Linear) else 1
        sizes = [spec.modules[name].shapes()[name][0] // experts for name in names]
        shape = (sum(sizes), *first.shapes()[names[0]][1:])
        flip = len(shape) == 2 and bool(self.transposed and re.match(self.transposed, first.name))
        if isinstance(first, Taps) and names[0] == first.weight:
            shape = first.channels, 1, first.taps
        shape = shape[::-1] if flip else shape
        turns = 1
        if count := self.turns.get(first.name.rpartition(".")[2]):
            turns = count(spec.blocks[int(first.name.split(".")[1])])
        return [
            Location(
                names=self._names(stored),
                shape=(experts, *shape) if experts > 1 and "*" not in stored else shape,
                experts=experts,
                transposed=flip,
                first_row=sum(sizes[:place]) // turns,
                run=sizes[place] // turns,
                period=sum(sizes) // turns,
                less_one=self.norms_less_one and name.endswith("norm.weight"),
            )
            for place, name in enumerate(names)
        ]

    def _names(self, stored: str) -> tuple[str, ...]:
        others = [
            other + stored.removeprefix(usual)
            for usual, other in self.other_prefixes.items()
            if stored.startswith(usual)
        ]
        return stored, *others
