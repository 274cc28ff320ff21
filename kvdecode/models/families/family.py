"""A family of models: how to read its config, and where its checkpoints keep each tensor."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from kvdecode.models.config import Config
from kvdecode.models.modules import Shape
from kvdecode.models.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a checkpoint keeps a canonical tensor, and in what form."""

    names: tuple[str, ...]
    """The names that the stored tensor may have, the usual one first."""
    shape: Shape
    """The stored tensor's shape."""
    transposed: bool
    first_row: int
    """Where this tensor's outputs start, when the stored one holds several."""
    run: int
    """So many of its outputs are stored together, and such runs start `period` rows apart."""
    period: int
    less_one: bool
    """The stored values are the canonical ones minus 1."""

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The ranges of stored outputs that hold a range of this tensor's."""
        for index in range(start // self.run, -(-stop // self.run)):
            first = index * self.run
            shift = self.first_row + index * self.period - first
            yield max(start, first) + shift, min(stop, first + self.run) + shift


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
    other_prefixes: Mapping[str, str] = field(default_factory=dict)
    """A stored name that starts with a key may start with its value instead."""
    transposed_layers: bool = False
    """Matrices inside layers are stored [inputs, outputs]."""
    stacked_by_head: bool = False
    """Stacked modules take turns, a head at a time."""
    norms_less_one: bool = False
    """A norm multiplies by 1 plus its stored weight."""

    def locations(self, spec: Spec) -> dict[str, Location]:
        stacks: dict[str, dict[str, Shape]] = {}
        for name, shape in spec.shapes().items():
            module, _, kind = name.rpartition(".")
            pattern = self.modules[re.sub(r"\d+", "{}", module)]
            stored = pattern.format(*re.findall(r"\d+", module))
            stacks.setdefault(f"{stored}.{kind}", {})[name] = shape

        table = {}
        for stored, parts in stacks.items():
            rows, first_row = sum(shape[0] for shape in parts.values()), 0
            turns = spec.blocks[0].mixer.heads if self.stacked_by_head and len(parts) > 1 else 1
            for name, shape in parts.items():
                whole = (rows, *shape[1:])
                flip = self.transposed_layers and name.startswith("layers.") and len(shape) == 2
                table[name] = Location(
                    names=self._names(stored),
                    shape=whole[::-1] if flip else whole,
                    transposed=flip,
                    first_row=first_row,
                    run=shape[0] // turns,
                    period=rows // turns,
                    less_one=self.norms_less_one and name.endswith("norm.weight"),
                )
                first_row += shape[0] // turns
        return table

    def _names(self, stored: str) -> tuple[str, ...]:
        others = [
            other + stored.removeprefix(usual)
            for usual, other in self.other_prefixes.items()
            if stored.startswith(usual)
        ]
        return stored, *others
