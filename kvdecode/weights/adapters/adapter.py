"""What an adapter changes in its base, by canonical name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kvdecode.models.spec import Spec
from kvdecode.weights.rows import Array
from kvdecode.weights.stored_tensors import Stored


@dataclass(frozen=True)
class Update:
    """A matrix becomes `weight + b @ a`. All arrays are float32."""

    a: Array
    """[rank, inputs], or [experts, rank, inputs]."""
    b: Array
    """[outputs, rank], with the adapter's scale in it. A lookup table's outputs are its rows."""
    magnitudes: Array | None = None
    """DoRA scales each row of that sum to its length here, or in a lookup table each column."""
    bias: Array | None = None
    """It is added to the module's own."""

    def rows(self, start: int, stop: int) -> Array:
        """Of `b @ a`. They are float64, so that float32 does not show how the rows were cut."""
        each = self.a.reshape(-1, *self.a.shape[-2:])
        outputs = len(self.b) // len(each)
        return np.concatenate(
            [
                self.b[max(start, n * outputs) : min(stop, (n + 1) * outputs)].astype(float)
                @ each[n]
                for n in range(start // outputs, -(-stop // outputs))
            ]
        )


@dataclass(frozen=True)
class Adapter:
    """A tensor is first replaced, then gets its trained tokens, and then its update.

    A tied head counts as a matrix of its own: what is meant for both ends is listed for both.
    """

    spec: Spec
    """The base's, but for the size of the vocabulary."""
    updates: Mapping[str, Update]
    """By module."""
    replaced: Mapping[str, Stored]
    """By tensor."""
    tokens: Mapping[str, Mapping[int, Array]]
    """By tensor: the rows that were trained alone."""
    fingerprint: Callable[[], str]
    """Of its values and of the settings that act on them, whatever the base."""

    def changes(self, name: str) -> bool:
        module = self.spec.modules[name].name
        return name in self.replaced or name in self.tokens or module in self.updates
