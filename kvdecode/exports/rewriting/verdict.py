"""What came of trying to rewrite an export. It is kept beside the result."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from kvdecode.files import checked, read_json

_FILE_NAME = "verdict.json"


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    note: str
    """The probe's figures, or the reason for refusing."""
    longest: int | None
    """For an export that states no limit or is held below it, the length that it was checked to."""
    why_limited: str = ""
    """As in `Signature`."""

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Verdict":
        return checked(read_json(path := folder / _FILE_NAME), cls, path)
