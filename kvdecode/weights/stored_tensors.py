"""Find each canonical tensor among a checkpoint's, and read its rows however they are stored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.files import refuse_adapter_tensors
from kvdecode.models import Architecture
from kvdecode.models.families.family import Location
from kvdecode.models.modules import Linear
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.formats import BLOCK, Format
from kvdecode.weights.quantised_matrix import QuantisedMatrix
from kvdecode.weights.quantised_tensors import QuantisedTensors
from kvdecode.weights.rows import Array, Rows, combined
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor
from kvdecode.weights.trainer_names import usual_names

Piece: TypeAlias = Tensor | QuantisedMatrix


@dataclass(frozen=True)
class Stored:
    at: Location
    pieces: Sequence[Piece]
    """One for each expert."""
    outputs: int
    """Of each."""

    def __str__(self) -> str:
        return str(self.pieces[0])

    def read(self, start: int, stop: int) -> Array:
        """As they are stored, or if they are quantised as float32."""
        parts = [self._plain(piece, *span)[rows] for piece, span, rows in self._spans(start, stop)]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def quantised_rows(self, start: int, stop: int, format: Format) -> Rows:
        parts = []
        for piece, span, rows in self._spans(start, stop):
            assert isinstance(piece, QuantisedMatrix)
            read = piece.rows(*span, format)
            fields = {name: field[rows] for name, field in read.fields().items()}
            parts.append(replace(read, values=read.values[rows], **fields))  # type: ignore[arg-type]
        return combined(parts, np.concatenate) if parts[1:] else parts[0]

    def _plain(self, piece: Piece, start: int, stop: int) -> Array:
        if isinstance(piece, QuantisedMatrix):
            return piece.read(start, stop)
        return piece.read(start, stop, transposed=self.at.transposed)

    def _spans(
        self, start: int, stop: int
    ) -> Iterator[tuple[Piece, tuple[int, int], Array | slice]]:
        """Each piece that has some of these rows, a range of its own, and which of those."""
        for expert in range(start // self.outputs, -(-stop // self.outputs)):
            first = expert * self.outputs
            rows = self.at.rows(max(start - first, 0), min(stop - first, self.outputs))
            low, high = int(rows[0]), int(rows[-1]) + 1
            picked = slice(None) if len(rows) == high - low else rows - low
            yield self.pieces[expert], (low, high), picked


def find_tensors(
    stored: Mapping[str, Tensor], architecture: Architecture, where: str
) -> dict[str, Stored]:
    """By canonical name. An MXFP4 matrix has its exponents under that name with `_scales`."""
    refuse_adapter_tensors(stored, where)
    spec, locations = architecture.spec, architecture.locations
    tensors = {name: stored[own] for name, own in usual_names(stored, locations, where).items()}

    quantised, used = QuantisedTensors(tensors, architecture.schemes), set[str]()

    def find(at: Location, outputs: int, *dtypes: str) -> Stored:
        for place in filter(None, (at, at.other)):
            for name in place.names:
                if (first := name.replace("*", "0")) in tensors or quantised.holds(first):
                    return Stored(place, pieces(name, place, dtypes), outputs // place.experts)
        raise missing(at.names[0].replace("*", "0"))

    def pieces(name: str, at: Location, dtypes: tuple[str, ...]) -> list[Piece]:
        names = [name.replace("*", str(n)) for n in range(at.experts if "*" in name else 1)]
        is_stacked, found = len(names) < at.experts, list[Piece]()
        for each in names:
            if len(at.shape) == 2 + is_stacked and quantised.holds(each):
                found += quantised.matrices(each, at)
                continue
            if each not in tensors:
                raise missing(each)
            (tensor := tensors[each]).check(at.shape, *dtypes)
            dtypes = (tensor.dtype,)
            used.add(each)
            if len(at.shape) == 3 and not is_stacked:  # A convolution's taps are one vector.
                tensor = replace(tensor, shape=(math.prod(at.shape),))
            found += tensor.parts() if is_stacked else [tensor]
        return found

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
    if architecture.schemes:
        quantised.refuse_unused(used)
    return found


def _in_mxfp4(at: Location, suffix: str, *more: int) -> Location:
    """Unlike the floats that it stands for, it has its outputs before its inputs."""
    experts, inputs, outputs = at.shape
    names = tuple(name + suffix for name in at.names)
    shape = experts, outputs, inputs // BLOCK, *more
    return replace(at, names=names, shape=shape, transposed=False)
