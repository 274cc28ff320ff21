"""Find each canonical tensor among a checkpoint's, and read its rows however they are stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.files import refuse_adapter_tensors
from kvdecode.models import Architecture
from kvdecode.models.families.family import Location
from kvdecode.models.modules import Linear
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.formats import BLOCK
from kvdecode.weights.rows import Array
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor
from kvdecode.weights.trainer_names import usual_names


@dataclass(frozen=True)
class Stored:
    at: Location
    pieces: list[Tensor]
    """One for each expert."""
    outputs: int
    """Of each."""

    def __str__(self) -> str:
        return str(self.pieces[0])

    def read(self, start: int, stop: int) -> Array:
        parts = []
        for expert in range(start // self.outputs, -(-stop // self.outputs)):
            first = expert * self.outputs
            rows = self.at.rows(max(start - first, 0), min(stop - first, self.outputs))
            low, high = int(rows[0]), int(rows[-1]) + 1
            values = self.pieces[expert].read(low, high, transposed=self.at.transposed)
            parts.append(values if len(rows) == high - low else values[rows - low])
        return np.concatenate(parts) if parts[1:] else parts[0]


def find_tensors(
    stored: Mapping[str, Tensor], architecture: Architecture, where: str
) -> dict[str, Stored]:
    """By canonical name. An MXFP4 matrix has its exponents under that name with `_scales`."""
    refuse_adapter_tensors(stored, where)
    spec, locations = architecture.spec, architecture.locations
    tensors = {name: stored[own] for name, own in usual_names(stored, locations, where).items()}

    def find(at: Location, outputs: int, *dtypes: str) -> Stored:
        for place in filter(None, (at, at.other)):
            for name in place.names:
                if name.replace("*", "0") in tensors:
                    return Stored(place, pieces(name, place, dtypes), outputs // place.experts)
        raise missing(at.names[0].replace("*", "0"))

    def pieces(name: str, at: Location, dtypes: tuple[str, ...]) -> list[Tensor]:
        names = [name.replace("*", str(n)) for n in range(at.experts if "*" in name else 1)]
        for each in names:
            if each not in tensors:
                raise missing(each)
            tensors[each].check(at.shape, *dtypes)
            dtypes = (tensors[each].dtype,)
        if len(names) < at.experts:
            return tensors[name].parts()
        if len(at.shape) == 3:  # A convolution's taps are one vector.
            return [replace(tensors[name], shape=(math.prod(at.shape),))]
        return [tensors[each] for each in names]

    def missing(name: str) -> ModelError:
        return ModelError(
            f"{where} has no tensor {name}, which config.json implies. "
            f"Its first is {min(stored, default='missing too')}. "
            "Use a complete checkpoint with its own config.json."
        )

    found = {}
    for name, (outputs, *_) in spec.shapes().items():
        at, module = locations[name], spec.modules[name]
        if spec.tied and name in (EMBEDDING, HEAD):  # Savers keep either of two tied tensors.
            at = replace(at, names=at.names + locations[EMBEDDING].names + locations[HEAD].names)
        if isinstance(module, Linear) and module.storage == "mxfp4" and name == module.weight:
            found[name] = find(_in_mxfp4(at, "_blocks", BLOCK // 2), outputs, "U8")
            found[f"{name}_scales"] = find(_in_mxfp4(at, "_scales"), outputs, "U8")
        else:
            found[name] = find(at, outputs, *FLOAT_CODES)
    return found


def _in_mxfp4(at: Location, suffix: str, *more: int) -> Location:
    """Unlike the floats that it stands for, it has its outputs before its inputs."""
    experts, inputs, outputs = at.shape
    names = tuple(name + suffix for name in at.names)
    shape = experts, outputs, inputs // BLOCK, *more
    return replace(at, names=names, shape=shape, transposed=False)
