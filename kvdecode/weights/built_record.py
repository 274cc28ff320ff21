"""`kvdecode.json`, which marks a built folder and says what it holds."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from kvdecode.errors import ModelError, RequestError
from kvdecode.files import read_json
from kvdecode.weights.formats import PRECISIONS

RECORD_FILE = "kvdecode.json"
FORMAT_VERSION = 1
"""Every later release must still read the folders of every earlier version."""

_SHA256 = re.compile(r"[0-9a-f]{64}")


def check_precision_name(precision: str) -> None:
    if precision not in ("auto", *PRECISIONS):
        raise RequestError(
            f"precision is {precision!r}. Use one of: auto, {', '.join(PRECISIONS)}."
        )


@dataclass(frozen=True)
class BuiltRecord:
    precision: str
    fingerprint: str
    files: list[str]
    """The other files that the build wrote. Any more in the folder are the user's."""

    def write(self, folder: Path) -> None:
        fields = {"version": FORMAT_VERSION, **asdict(self)}
        (folder / RECORD_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "BuiltRecord":
        path = folder / RECORD_FILE
        fields = read_json(path)
        version = fields.get("version")
        if type(version) is int and version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this kvdecode reads up to version "
                f"{FORMAT_VERSION}. Upgrade kvdecode, or build a new folder from the checkpoint."
            )
        fingerprint, files = fields.get("fingerprint"), fields.get("files")
        valid = {
            "version": type(version) is int and version == FORMAT_VERSION,
            "precision": fields.get("precision") in [*PRECISIONS],
            "fingerprint": isinstance(fingerprint, str) and _SHA256.fullmatch(fingerprint),
            "files": isinstance(files, list) and all(isinstance(name, str) for name in files),
        }
        for key, ok in valid.items():
            if not ok:
                raise ModelError(f"{path} has no valid {key}. Build a new folder.")
        return cls(fields["precision"], fields["fingerprint"], fields["files"])

    def check_precision(self, wanted: str, model: str) -> None:
        if wanted not in ("auto", self.precision):
            raise ModelError(
                f"{model} was built at precision {self.precision}, so it cannot be used at "
                f"{wanted}. Leave the precision out, or start from the original checkpoint."
            )
