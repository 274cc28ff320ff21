"""What probing an export found, as it is kept in the cache."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvdecode.files import read_json
from kvdecode.graphs.signature import Cache, Call, Input, Signature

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
        (folder / _FILE_NAME).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        values = read_json(folder / _FILE_NAME)
        signature = values["signature"]
        for name in ("call", "start"):
            if call := signature[name]:
                call["inputs"] = tuple(Input(**_with_tuples(each)) for each in call["inputs"])
                signature[name] = Call(**call)
        signature["caches"] = tuple(Cache(**_with_tuples(each)) for each in signature["caches"])
        values["signature"] = Signature(**signature)
        return cls(**values)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
