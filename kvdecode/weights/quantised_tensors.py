"""Gather the tensors of each quantised matrix, and hold them against the config's schemes."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kvdecode.errors import ModelError
from kvdecode.models.families.family import Location
from kvdecode.models.modules import Shape
from kvdecode.models.quantisation import Scheme
from kvdecode.weights.quantised_matrix import TRANSPOSED, QuantisedMatrix, words_for
from kvdecode.weights.tensor_files import FLOAT_CODES, ColumnReader, Tensor

_OF_ACTIVATIONS = re.compile(
    r"(^|_)(input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)$"
)
"""Activations and the KV cache are rounded as for any other model, so these have no use."""
_BUFFER = re.compile(r"\.(inv_freq|(attn|attention)\.(masked_)?bias)$")
_BYTE_PACKINGS = {"I8": "int8", "F8_E4M3": "fp8"}
_CURE = "Use a complete checkpoint with its own config.json."


class QuantisedTensors:
    """Names are those that `save_pretrained` would have written."""

    def __init__(self, tensors: Mapping[str, Tensor], schemes: Sequence[Scheme]) -> None:
        self._tensors, self._schemes = tensors, schemes
        self._columns = ColumnReader()
        self._used: set[str] = set()
        self._modules: set[str] = set()

    def holds(self, name: str) -> bool:
        """Whether the matrix that would have this name in floats is there, and quantised."""
        return self._values_of(name) is not None

    def matrices(self, name: str, at: Location) -> list[QuantisedMatrix]:
        """One for each expert, if they are stacked."""
        found = self._values_of(name)
        assert found is not None
        own, packings = found
        values = self._tensors[own]
        if not (schemes := [scheme for scheme in self._schemes if scheme.packing in packings]):
            raise ModelError(
                f"{values} is quantised, as {values.dtype}, but config.json has no "
                f"quantization_config that says how. {_CURE}"
            )
        if packings == TRANSPOSED:
            module = own.removesuffix("qweight")
            names = [f"{module}{part}" for part in ("scales", "qzeros", "g_idx")]
        else:
            names = [f"{name}_{part}" for part in ("scale", "zero_point", "g_idx")]
            if packings == ("fp8",) and names[0] not in self._tensors:
                names[0] += "_inv"
        scales, zeros, groups = map(self._tensors.get, names)
        if scales is None:
            raise _lacks(values, names[0])
        self._used |= {own, *names, f"{name}_shape"}
        self._modules.add(name.removesuffix(".weight"))

        *stack, outputs, inputs = at.shape
        if at.transposed and packings != TRANSPOSED:
            raise ModelError(
                f"{values} is quantised with its outputs last, which is not supported. "
                "Use the unquantised checkpoint, with precision int8 or int4."
            )
        if at.transposed:
            outputs, inputs = inputs, outputs
        scheme = _scheme_of(values, scales, schemes, (*stack, outputs, inputs), zeros, groups)
        rows, columns = _blocks(scheme, outputs, inputs)
        if zeros is None and (packings == TRANSPOSED or not scheme.symmetric):
            raise _lacks(values, names[1])
        if groups is None and scheme.ordered and columns > 1:
            raise _lacks(values, names[2])

        def parts(tensor: Tensor, shape: Shape, *dtypes: str) -> list[Tensor]:
            if math.prod(tensor.shape) == math.prod((*stack, *shape)) and 1 in shape:
                tensor = replace(tensor, shape=(*stack, *shape))  # Savers drop axes of 1.
            tensor.check((*stack, *shape), *dtypes)
            return tensor.parts() if stack else [tensor]

        def turned(*shape: int) -> Shape:
            return shape[::-1] if packings == TRANSPOSED else shape

        nothing = [None] * math.prod(stack)
        is_packed = zeros and (zeros.dtype == "I32" or packings == TRANSPOSED) and rows == outputs
        zero_rows = words_for(rows, scheme.bits) if is_packed else rows
        zero_type = "I32" if is_packed else "F8_E4M3" if packings == ("fp8",) else "I8"
        exponents = ("F8_E8M0", "U8") if packings == ("fp8",) else ()
        value_type = "I32" if own != name else values.dtype
        return [
            QuantisedMatrix(scheme, outputs, inputs, *tensors, self._columns.read)
            for tensors in zip(
                parts(values, _value_shape(scheme, outputs, inputs), value_type),
                parts(scales, turned(rows, columns), *FLOAT_CODES, *exponents),
                parts(zeros, turned(zero_rows, columns), zero_type) if zeros else nothing,
                parts(groups, (inputs,), "I32", "I64") if groups else nothing,
                strict=True,
            )
        ]

    def refuse_unused(self, floats: Collection[str]) -> None:
        """Refuse what a quantiser added to the model and would be ignored. `floats` are used."""
        used = self._used.intersection(self._tensors).union(floats)
        modules = {name.rpartition(".")[0] for name in used}
        layers = {found[0] for name in used if (found := re.match(r".*?\.\d+(?=\.)", name))}
        for name in sorted(self._tensors.keys() - used):
            tensor, (module, _, last) = self._tensors[name], name.rpartition(".")
            if _OF_ACTIVATIONS.search(last) or _BUFFER.search(name):
                continue
            owners = {name[: dot.start()] for dot in re.finditer(r"\.", name)}
            weight = f"{module}.weight"
            is_spare = weight in self._tensors or self.holds(weight)
            is_spare = is_spare and owners.isdisjoint(self._modules)
            if module not in modules and (is_spare or owners.isdisjoint(layers | modules)):
                continue  # A tower, an extra head, or the keys of a layer that borrows them.
            if last == "bias" and _is_zero(tensor):  # AutoGPTQ gave every module one.
                continue
            raise ModelError(
                f"{tensor} would change the model's results, and is not supported. "
                "Use a checkpoint that was quantised without it, or the unquantised one with "
                "precision int8 or int4."
            )

    def _values_of(self, name: str) -> tuple[str, tuple[str, ...]] | None:
        """The tensor with a matrix's values, and the packings that it can be in."""
        if (own := f"{name.removesuffix('weight')}qweight") in self._tensors:
            return own, TRANSPOSED
        if (own := f"{name}_packed") in self._tensors:
            return own, ("words",)
        if name in self._tensors and (packing := _BYTE_PACKINGS.get(self._tensors[name].dtype)):
            return name, (packing,)
        return None


def _scheme_of(
    values: Tensor,
    scales: Tensor,
    schemes: Sequence[Scheme],
    shape: Shape,
    zeros: Tensor | None,
    groups: Tensor | None,
) -> Scheme:
    """The one that gives tensors of these sizes, or else the nearest, for the error's sake."""
    *stack, outputs, inputs = shape

    def sized(scheme: Scheme) -> Scheme:
        rows, columns = scheme.block
        if stack and not rows and scales.shape[1:] == (2, 1):  # one for the gate, one for up
            rows = outputs // 2
        block = min(rows or outputs, outputs), min(columns or inputs, inputs)
        return replace(scheme, block=block)

    def fit(scheme: Scheme) -> tuple[bool, ...]:
        return (
            values.shape == (*stack, *_value_shape(scheme, outputs, inputs)),
            math.prod(scales.shape) == math.prod((*stack, *_blocks(scheme, outputs, inputs))),
            zeros is not None or scheme.symmetric,
            groups is not None or not scheme.ordered,
        )

    options = [sized(scheme) for scheme in schemes]
    best = max(options, key=lambda scheme: (fit(scheme), scheme.bits, not scheme.symmetric))
    blocks = {scheme.block for scheme in options if all(fit(scheme))}
    if len(blocks) > 1 and groups is None:
        raise ModelError(
            f"{scales} suits more than one of the config's group sizes. "
            "Use a checkpoint whose group sizes divide its widths."
        )
    return best


def _value_shape(scheme: Scheme, outputs: int, inputs: int) -> Shape:
    match scheme.packing:
        case "awq":
            return inputs, words_for(outputs, scheme.bits)
        case "gptq" | "gptq_v2":
            return words_for(inputs, scheme.bits), outputs
        case "words":
            return outputs, words_for(inputs, scheme.bits)
    return outputs, inputs


def _blocks(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int]:
    return -(-outputs // scheme.block[0]), -(-inputs // scheme.block[1])


def _is_zero(tensor: Tensor) -> bool:
    return not any(chunk.strip(b"\0") for chunk in tensor.chunks())


def _lacks(values: Tensor, name: str) -> ModelError:
    return ModelError(f"{values} comes without {name}, which its quantisation needs. {_CURE}")
