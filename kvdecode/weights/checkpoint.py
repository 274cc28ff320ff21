"""A transformers checkpoint, converted to a precision as it is read."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.files import refuse_adapter_tensors
from kvdecode.models import Architecture
from kvdecode.models.modules import Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.base import finite
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.fingerprint import fingerprint
from kvdecode.weights.formats import Format
from kvdecode.weights.rows import Array, slabs
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor, open_checkpoint
from kvdecode.weights.trainer_names import usual_names


class Checkpoint(Conversion):
    """Implements `Weights`. Every name, shape and type is checked before any work starts."""

    def __init__(
        self, folder: Path, config: Mapping[str, Any], architecture: Architecture, precision: str
    ) -> None:
        self.spec = architecture.spec
        self._config = config
        self._locations = architecture.locations
        self._stored = open_checkpoint(folder)
        self._tensors = self._find_tensors(folder)
        self._requested = precision

        self._tied = self.spec.tied and self._head_is_embedding()
        self.precision = self._commonest_format() if precision == "auto" else precision
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        return fingerprint(self._config, self._stored)

    def vector(self, name: str) -> Array:
        values = self._read(name, 0, self.shapes[name][0]).astype(np.float32)
        return values + 1 if self._locations[name].less_one else values

    def _stored_format(self, name: str) -> Format:
        return FLOAT_CODES[self._tensors[name].dtype]

    def _origin(self, name: str) -> str:
        return str(self._tensors[name])

    def _read(self, name: str, start: int, stop: int) -> Array:
        tensor, at = self._tensors[name], self._locations[name]
        runs = [tensor.read(*rows, transposed=at.transposed) for rows in at.runs(start, stop)]
        return finite(np.concatenate(runs) if runs[1:] else runs[0], tensor)

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        refuse_adapter_tensors(self._stored, str(folder))
        usual = usual_names(self._stored, self._locations, str(folder))
        tensors = {}
        for name, location in self._locations.items():
            names = location.names
            if self.spec.tied and name in (EMBEDDING, HEAD):
                # Savers keep either of two tied tensors.
                names += self._locations[EMBEDDING].names + self._locations[HEAD].names
            found = next((self._stored[usual[each]] for each in names if each in usual), None)
            if found is None:
                raise ModelError(
                    f"{folder} has no tensor {names[0]}, which config.json implies. "
                    f"Its first is {min(self._stored, default='missing too')}. "
                    "Use a complete checkpoint with its own config.json."
                )
            found.check(location.shape, *FLOAT_CODES)
            tensors[name] = found
        return tensors

    def _head_is_embedding(self) -> bool:
        """A stored head that differs is used whatever the config says, as in transformers 5."""
        return self._tensors[HEAD] == self._tensors[EMBEDDING] or all(
            np.array_equal(self._read(HEAD, *rows), self._read(EMBEDDING, *rows))
            for rows in slabs(self.spec.vocab_size, self.spec.width)
        )

    def _commonest_format(self) -> str:
        values: Counter[str] = Counter()
        for name, shape in self.spec.shapes().items():
            values[str(self.format(name))] += math.prod(shape)
        return values.most_common(1)[0][0]
