"""Which format each of a checkpoint's quantised matrices is held in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from kvdecode.models.modules import Linear
from kvdecode.models.quantisation import Scheme
from kvdecode.models.spec import HEAD, Spec
from kvdecode.weights.formats import BLOCK, FP16, FP32, Format
from kvdecode.weights.quantised_matrix import QuantisedMatrix, integers
from kvdecode.weights.stored_tensors import Stored


def quantised_formats(tensors: Mapping[str, Stored], widened: Format) -> dict[str, Format]:
    """Those that no quantised format holds are `widened`."""
    smallest, formats, inputs = cache(QuantisedMatrix.smallest_format), {}, {}
    for name, stored in tensors.items():
        if matrices := [it for it in stored.pieces if isinstance(it, QuantisedMatrix)]:
            each = {smallest(matrix) for matrix in matrices}
            has_orders = len(matrices) > 1 and any(format.ordered for format in each)
            is_whole = len(matrices) == len(stored.pieces)
            format = _common(each) if is_whole and not has_orders else FP32
            formats[name] = widened if format.is_float else format
            inputs[name] = matrices[0].inputs

    # A layer's matrices can only be fused if they agree on scales and zero points.
    def kin(name: str) -> object:
        layer, format = name.rsplit(".", 2)[0], formats[name]
        return layer, inputs[name], replace(format, scale_bits=0, zero_point=False)

    alike: dict[object, set[Format]] = {}
    for name, format in formats.items():
        alike.setdefault(kin(name), set()).add(format)
    return {name: _common(alike[kin(name)]) for name in formats}


def expected_formats(spec: Spec, schemes: Sequence[Scheme]) -> dict[str, Format]:
    """How a device would hold the layers' matrices, if all were in the config's first scheme."""
    scheme = schemes[0]
    group = BLOCK if scheme.block[1] % BLOCK == 0 else BLOCK // 2
    format = integers(4 if scheme.bits <= 4 else 8, group, 16, not scheme.symmetric, False)
    if scheme.packing == "fp8" or scheme.block[1] % group:
        format = FP16
    return {
        name: FP16 if module.experts > 1 and scheme.ordered and scheme.block[1] else format
        for name, module in spec.modules.items()
        if isinstance(module, Linear) and name == module.weight and name != HEAD
    }


def _common(formats: Collection[Format]) -> Format:
    if len(formats) == 1:
        return next(iter(formats))
    if not all(format.is_integer for format in formats):
        return FP32
    return integers(
        max(format.bits for format in formats),
        min(format.group for format in formats),
        max(format.scale_bits for format in formats),
        any(format.zero_point for format in formats),
        any(format.ordered for format in formats),
    )
