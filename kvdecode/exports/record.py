"""What studying an export found, as it is kept in the cache."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvdecode import hub
from kvdecode.contract import Cache, Call, Contract, Input

_FILE_NAME = "record.json"


@dataclass(frozen=True, kw_only=True)
class Record:
    contract: Contract
    repairs: list[str]
    notes: list[str]
    length_is_known: bool
    precision: str
    fingerprint: str

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        values = hub.read_json(folder / _FILE_NAME)
        contract = values["contract"]
        for name in ("call", "start"):
            if call := contract[name]:
                call["inputs"] = tuple(Input(**_with_tuples(each)) for each in call["inputs"])
                contract[name] = Call(**call)
        contract["caches"] = tuple(Cache(**_with_tuples(each)) for each in contract["caches"])
        values["contract"] = Contract(**contract)
        return cls(**values)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
