"""`kvdecode.json`, which marks a built folder and says what it holds."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from kvdecode.errors import ModelError, RequestError
from kvdecode.files import checked, read_json
from kvdecode.weights.formats import HELD_BITS, PRECISIONS, Format

RECORD_FILE = "kvdecode.json"
FORMAT_VERSION = 3
"""Every later release must still read the folders of every earlier version."""

_CURE = "Build a new folder."


def check_precision_name(precision: str) -> None:
    if precision not in ("auto", *PRECISIONS):
        own = " A file that is stored so keeps it at auto." * (str(precision) in HELD_BITS)
        raise RequestError(
            f"precision is {precision!r}.{own} Use one of: auto, {', '.join(PRECISIONS)}."
        )


@dataclass(frozen=True)
class BuiltRecord:
    precision: str
    fingerprint: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    files: list[str]
    """The other files that the build wrote. Any more in the folder are the user's."""
    formats: dict[str, Format] = field(default_factory=dict)
    """Of the matrices that were quantised elsewhere, unless kvdecode has the same format."""

    def write(self, folder: Path) -> None:
        fields = {"version": FORMAT_VERSION, **asdict(self)}
        (folder / RECORD_FILE).write_text(json.dumps(fields, indent=2) + "\n", newline="\n")

    @classmethod
    def read(cls, folder: Path) -> "BuiltRecord":
        path = folder / RECORD_FILE
        fields = read_json(path)
        version = checked(fields.get("version"), int, f"The version in {path}", _CURE)
        if not 1 <= version <= FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this kvdecode reads up to version "
                f"{FORMAT_VERSION}. Upgrade kvdecode, or build a new folder from the checkpoint."
            )
        record = checked(fields, cls, path, _CURE)
        if record.precision not in HELD_BITS:
            raise ModelError(f"{path} has no valid precision. {_CURE}")
        return record

    def check_precision(self, wanted: str, model: str) -> None:
        if wanted not in ("auto", self.precision):
            raise ModelError(
                f"{model} was built at precision {self.precision}, so it cannot be used at "
                f"{wanted}. Leave the precision out, or start from the original checkpoint."
            )
