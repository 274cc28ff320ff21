"""What probing an export found, as it is kept in the cache."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvdecode.graphs.signature import Signature

_FILE_NAME = "record.json"


@dataclass(frozen=True, kw_only=True)
class Findings:
    signature: Signature
    repairs: list[str]
    notes: list[str]
    length_is_known: bool
    precision: str
    fingerprint: str

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        return msgspec.json.decode((folder / _FILE_NAME).read_bytes(), type=cls)
