"""Random matrices in the formats that other quantisers write."""

import zlib
from dataclasses import replace

import numpy as np

from kvdecode.files import locate
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights import built_folder, readers
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.formats import ASYMMETRIC_INT4, FP32, Q3_K, Q4_K, Q6_K, RUN
from kvdecode.weights.rows import Rows


def random_rows(format, shape, size=1.0, seed=0):
    """Weights of about this size, with every level. The order depends only on the shape."""
    rng, levels = np.random.default_rng(seed), 2**format.bits
    groups, runs = ((shape[0], -(-shape[1] // each)) for each in (format.group, RUN))
    step = size / {"nl4": 128, "fp8": 100}.get(format.grid, levels / (2 - format.minimum))

    def integers(shape, count, offset):
        return (rng.integers(count, size=shape) - offset).astype(np.int8)

    def numbers(name, size):
        if format.runs:
            factors = (rng.standard_normal(runs) * size / 74).astype(np.float16)
            return {name: integers(groups, 256, 128), f"run_{name}": factors}
        return {name: (rng.standard_normal(groups) * size).astype(f"float{format.scale_bits}")}

    if format.grid == "fp4":
        fields = {
            "scales": np.uint8(125 + np.log2(size)) + rng.integers(3, size=groups, dtype="u1")
        }
    else:
        fields = numbers("scales", step) | (numbers("minimums", size / 2) if format.minimum else {})
    if format.zero_point:
        fields["zeros"] = integers(groups, levels, format.offset)
    if format.ordered:
        fields["order"] = np.random.default_rng(shape[1]).permutation(shape[1]).astype(np.int32)
    if format.grid == "fp8":
        return Rows(
            format,
            (100 * rng.standard_normal(shape)).clip(-448, 448).astype(format.dtype),
            **fields,
        )
    return Rows(format, integers(shape, levels, format.offset), **fields)


class RandomlyQuantised(Conversion):
    """A checkpoint whose matrices are replaced. `format_of(name)` may give None to keep one."""

    _rotates = True

    def __init__(self, floats, format_of, precision):
        self.spec, self._floats, self._format_of = floats.spec, floats, format_of
        self._tied = HEAD not in floats.shapes
        self._choose(precision)
        self.shapes = self._held_shapes()

    def fingerprint(self):
        return self._floats.fingerprint()

    def vector(self, name):
        return self._floats.vector(name)

    def _origin(self, name):
        return EMBEDDING if name == HEAD and self._tied else name

    def _stored_format(self, name):
        name = self._origin(name)
        return (len(self._floats.shapes[name]) == 2 and self._format_of(name)) or FP32

    def _stored_rows(self, name, start, stop):
        name, format = self._origin(name), self._stored_format(name)
        shape = self._floats.shapes[name]
        values = self._floats.rows(name, 0, shape[0]).floats()
        if format != FP32:
            return random_rows(format, shape, values.std(), zlib.crc32(name.encode())).part(
                start, stop
            )
        return Rows(FP32, values[start:stop])


def by_module(rest=None, **formats):
    return lambda name: formats.get(name.split(".")[-2], rest)


def build_quantised(checkpoint, output, format_of, precision="auto"):
    """A built folder. At precision fp32 it has the same values, as floats."""
    floats, folder = readers.open_weights(locate(checkpoint), "auto")
    output.mkdir()
    readers.copy_text_files(folder, output)
    built_folder.write(RandomlyQuantised(floats, format_of, precision), output)
    return output


def mixed_llama(folder):
    """With each thing that a GPU's graph does for foreign formats. Returns it as floats too."""
    from checkpoints import GPU_LLAMA, tiny_llama

    tiny_llama(folder / "source", **GPU_LLAMA | {"intermediate_size": 128})
    ordered = replace(ASYMMETRIC_INT4, ordered=True)
    format_of = by_module(Q4_K, value=Q6_K, output=Q3_K, down=ordered)
    return [
        build_quantised(folder / "source", folder / it, format_of, it) for it in ("auto", "fp32")
    ]
