"""What the file of ORT's CUDA provider says of itself, read without loading it.

Each release links to other libraries, and is compiled for other GPUs.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_NEEDED, _PTX, _ONLY_THIS_GPU = 1, 1, 1 << 20
_FATBIN = 0xBA55ED50


@dataclass(frozen=True, order=True)
class Code:
    """One of the forms that its kernels come in."""

    capability: tuple[int, int]
    is_ptx: bool
    """The driver compiles it on first use, for any later GPU."""
    is_specific: bool
    """As sm_90a is: it runs on no later GPU."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        if self.is_specific:
            return capability == self.capability
        is_akin = self.is_ptx or capability[0] == self.capability[0]
        return is_akin and capability >= self.capability


@dataclass(frozen=True)
class Provider:
    libraries: list[str]
    """Those that it links to."""
    codes: set[Code]

    @classmethod
    def read(cls, path: Path) -> "Provider":
        """A `ValueError` if it is not a whole 64-bit ELF file."""
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
            try:
                sections = _sections(elf)
                codes = set(_codes(elf, *sections.get(".nv_fatbin", (0, 0))))
                entries = struct.iter_unpack("<qQ", elf[slice(*sections[".dynamic"])])
                names = sections[".dynstr"][0]
                return cls([_text(elf, names + at) for tag, at in entries if tag == _NEEDED], codes)
            except (LookupError, OverflowError, struct.error) as error:
                raise ValueError("the file is cut short or damaged") from error


def _sections(elf: mmap.mmap) -> dict[str, tuple[int, int]]:
    """Where each starts and ends."""
    magic, table, count, of_names = struct.unpack_from("<5s35xQ12xHH", elf)
    if magic != b"\x7fELF\x02":
        raise ValueError("not a 64-bit ELF file")
    headers = [struct.unpack_from("<I20xQQ24x", elf, table + 64 * i) for i in range(count)]
    names = headers[of_names][1]
    return {_text(elf, names + name): (start, start + size) for name, start, size in headers}


def _codes(elf: mmap.mmap, at: int, end: int) -> Iterator[Code]:
    """There is a fat binary for each source file, and in that an entry for each form."""
    while at < end:
        magic, header, size = struct.unpack_from("<I2xHQ", elf, at)
        if magic != _FATBIN or not header:
            return
        entry, at = at + header, at + header + size
        while entry < at:
            kind, header, size, target, flags = struct.unpack_from("<H2xIQ12xI8xQ", elf, entry)
            if not header:
                raise ValueError("an entry has no header")
            yield Code(divmod(target, 10), kind == _PTX, bool(flags & _ONLY_THIS_GPU))
            entry += header + size


def _text(elf: mmap.mmap, at: int) -> str:
    return elf[at : elf.find(b"\0", at)].decode()
