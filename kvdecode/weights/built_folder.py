"""The device-neutral folder that users keep. docs/models.md defines its format."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kvdecode.errors import ModelError, RequestError
from kvdecode.files import TEMPLATE_FOLDER, text_files_in
from kvdecode.files.atomic import atomic_folder
from kvdecode.models.modules import Shape
from kvdecode.models.spec import HEAD, Spec
from kvdecode.progress import progress
from kvdecode.weights import foreign_tensors
from kvdecode.weights.built_record import RECORD_FILE, BuiltRecord
from kvdecode.weights.conversion import format_at, unrotated
from kvdecode.weights.formats import FP32, INT4, INT6, INT8, ROTATED_INT8, Format
from kvdecode.weights.interface import Weights, finite
from kvdecode.weights.quantise import LONGEST_OCTET, convert, octet_lengths
from kvdecode.weights.rows import (
    Array,
    Rows,
    four_in_three,
    nibbles_of,
    sixes_of,
    slabs,
    two_per_byte,
)
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor, TensorWriter, open_file

WEIGHTS_FILE = "weights.safetensors"
_FORMATS = {**FLOAT_CODES, "I8": INT8, "U8": INT4}
_ROTATED_FORMATS = {"I8": ROTATED_INT8, "U8": INT6}
_CODES = {format: code for code, format in (*_FORMATS.items(), *_ROTATED_FORMATS.items())}


class BuiltFolder:
    """Implements `Weights`."""

    def __init__(
        self, folder: Path, record: BuiltRecord, spec: Spec, *, rotates: bool = True
    ) -> None:
        self.spec, self.precision = spec, record.precision
        self._record, self._rotates = record, rotates
        self._path = folder / WEIGHTS_FILE
        self._stored = open_file(self._path)

        shapes = spec.shapes()
        if spec.tied and HEAD not in self._stored:
            del shapes[HEAD]
        self.shapes: Mapping[str, Shape] = shapes
        for name, shape in shapes.items():
            format = self._stored_format(name) if shape[1:] else FP32
            entries = foreign_tensors.entries if self._is_foreign(name) else _entries
            for stored, (dtype, its_shape) in entries(name, shape, format).items():
                self._tensor(stored).check(its_shape, dtype)

    def fingerprint(self) -> str:
        return self._record.fingerprint

    def format(self, name: str) -> Format:
        format = self._stored_format(name)
        return format if self._rotates else unrotated(format)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        rows, format = self._stored_rows(name, start, stop), self.format(name)
        try:
            return rows if rows.format == format else convert(rows.floats(), format)
        except OverflowError:
            raise ModelError(
                f"{self._tensor(name)} is too large for a GPU. Use device cpu."
            ) from None

    def _is_foreign(self, name: str) -> bool:
        return name in self._record.formats and len(self.shapes[name]) == 2

    def _stored_format(self, name: str) -> Format:
        if self._is_foreign(name):
            if not foreign_tensors.is_known(format := self._record.formats[name]):
                raise ModelError(f"{self._tensor(name)} has an unknown format. Build a new folder.")
            return format
        if (usual := format_at(self.precision, self.spec, name, FP32, False)).grid == "fp4":
            return usual
        is_rotated = (
            _scales_name(name, INT6) in self._stored and self.shapes[name][1] % INT6.group == 0
        )
        tensor, formats = self._tensor(name), _ROTATED_FORMATS if is_rotated else _FORMATS
        tensor.check(tensor.shape, *formats)
        return formats[tensor.dtype]

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        tensor, format = self._tensor(name), self._stored_format(name)
        if self._is_foreign(name):
            return foreign_tensors.read(self._stored, name, self.shapes[name], format, start, stop)
        values = tensor.read(start, stop)
        if not format.is_integer:
            return Rows(format, finite(values, tensor))
        scales = self._tensor(_scales_name(name, format))
        if format.grid == "fp4":
            return Rows(format, nibbles_of(values), scales.read(start, stop))
        if format == INT4:
            values = nibbles_of(values)[:, : self.shapes[name][1]] - 8
        elif format == INT6:
            values = sixes_of(values)
        elif (
            format.rotated
            and octet_lengths(values.reshape(-1, format.group).T.copy()).max() > LONGEST_OCTET
        ):
            raise ModelError(f"{tensor} holds a block that is out of range. Build a new folder.")
        return Rows(format, values, finite(scales.read(start, stop), scales))

    def vector(self, name: str) -> Array:
        tensor = self._tensor(name)
        return finite(tensor.read(0, tensor.shape[0]), tensor)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._stored:
            raise ModelError(
                f"{self._path} has no tensor {name}, which config.json implies. Build a new folder."
            )
        return self._stored[name]


def write(weights: Weights, folder: Path, doing: str = "Writing") -> None:
    """Add the weights and the record to a folder that holds the text files."""
    fingerprint = weights.fingerprint()
    entries: dict[str, tuple[str, Shape]] = {}
    foreign: dict[str, Format] = {}
    for name, shape in weights.shapes.items():
        format = weights.format(name) if shape[1:] else FP32
        if format in _CODES or format == format_at(
            weights.precision, weights.spec, name, FP32, False
        ):
            entries |= _entries(name, shape, format)
        else:
            entries |= foreign_tensors.entries(name, shape, foreign.setdefault(name, format))
    total = sum(math.prod(shape) for shape in weights.shapes.values() if len(shape) == 2)
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        progress(f"{doing} {weights.precision} weights", total) as advance,
    ):
        writer = TensorWriter(file, entries)
        for name, shape in weights.shapes.items():
            if len(shape) == 1:
                writer.append(name, weights.vector(name))
                continue
            for start, stop in slabs(*shape):
                rows = weights.rows(name, start, stop)
                arrays = (
                    foreign_tensors.arrays(name, rows, start == 0)
                    if name in foreign
                    else _arrays(name, rows)
                )
                for stored, array in arrays.items():
                    writer.append(stored, array)
                advance(rows.values.size)
    files = sorted([WEIGHTS_FILE, *text_files_in(folder)])
    BuiltRecord(weights.precision, fingerprint, files, foreign).write(folder)


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Yield a folder that then becomes `output`, provided that no file of the user's is lost."""
    try:
        _check_replaceable(output)
        with atomic_folder(output) as staging:
            yield staging
            _check_replaceable(output)  # a build is long enough for files to have arrived
    except OSError as error:
        raise ModelError(
            f"{output} cannot be built ({error}). Choose a writable folder on a disk with room."
        ) from error


def _check_replaceable(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise RequestError(f"{output} is a file. Choose a new or empty folder for the output.")
    if output.resolve().is_mount():
        raise RequestError(
            f"{output} is a mount point, so a finished build cannot take its place. "
            f"Choose a folder in it, such as {output / 'model'}."
        )
    ours = (
        {RECORD_FILE, *BuiltRecord.read(output).files} if (output / RECORD_FILE).exists() else set()
    )
    paths = set(output.iterdir())
    if ours and (templates := output / TEMPLATE_FOLDER).is_dir():
        paths = paths - {templates} | set(templates.iterdir())
    for path in sorted(paths):
        if (name := path.relative_to(output).as_posix()) not in ours or not path.is_file():
            raise RequestError(
                f"{output} holds {name}, which no build wrote and this one would delete. "
                "Choose a new or empty folder for the output."
            )


def _arrays(name: str, rows: Rows) -> dict[str, Array]:
    scales = {} if rows.scales is None else {_scales_name(name, rows.format): rows.scales}
    return {name: _stored_values(rows)} | scales


def _stored_values(rows: Rows) -> Array:
    if rows.format == INT6:
        return four_in_three(rows.values.reshape(-1, 4), 1).reshape(len(rows.values), -1)
    return two_per_byte(rows) if rows.format.bits == 4 else rows.values


def _entries(name: str, shape: Shape, format: Format) -> dict[str, tuple[str, Shape]]:
    """The dtypes and shapes that a canonical tensor is stored in."""
    if not format.is_integer:
        return {name: (_CODES[format], shape)}
    (outputs, inputs), is_fp4 = shape, format.grid == "fp4"
    width, groups = math.ceil(inputs * format.bits / 8), math.ceil(inputs / format.group)
    return {
        name: ("U8" if is_fp4 else _CODES[format], (outputs, width)),
        _scales_name(name, format): ("U8" if is_fp4 else "F16", (outputs, groups)),
    }


def _scales_name(name: str, format: Format) -> str:
    return f"{name.removesuffix('.weight')}.{'rotated_' * format.rotated}scales"
