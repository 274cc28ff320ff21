"""A family of models: how to read its config, and where its checkpoints keep each tensor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvdecode.architectures.config import Config
from kvdecode.architectures.spec import Shape, Spec


@dataclass(frozen=True)
class Location:
    """Where a checkpoint keeps a canonical tensor."""

    names: tuple[str, ...]
    """The names that the stored tensor may have, the usual one first."""
    shape: Shape
    """The stored tensor's shape."""
    transposed: bool
    first_row: int
    """Where this tensor's outputs start, when the stored one holds several."""


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]
    """The values of `architectures` that generate text."""
    read: Callable[[Config], Spec]
    modules: Mapping[str, str]
    """Canonical module to stored module, with `{}` for the layer's index.

    Modules that map to the same one are stacked in it, in the order of `Spec.shapes`.
    """
    optional_prefix: str = ""
    transposed_layers: bool = False
    """Matrices inside layers are stored [inputs, outputs]."""

    def locations(self, spec: Spec) -> dict[str, Location]:
        stacks: dict[str, dict[str, Shape]] = {}
        for name, shape in spec.shapes().items():
            module, _, kind = name.rpartition(".")
            pattern = self.modules[re.sub(r"\d+", "{}", module)]
            stored = pattern.format(*re.findall(r"\d+", module))
            stacks.setdefault(f"{stored}.{kind}", {})[name] = shape

        table = {}
        for stored, parts in stacks.items():
            names = (stored, stored.removeprefix(self.optional_prefix))
            rows, first_row = sum(shape[0] for shape in parts.values()), 0
            for name, shape in parts.items():
                whole = (rows, *shape[1:])
                flip = self.transposed_layers and name.startswith("layers.") and len(shape) == 2
                table[name] = Location(names, whole[::-1] if flip else whole, flip, first_row)
                first_row += shape[0]
        return table
