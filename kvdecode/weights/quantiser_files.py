"""Quantisation settings that lie beside `config.json`."""

from typing import Any

from kvdecode.files import QUANTISER_FILES, Source, read_json


def with_quantiser_files(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    """They add what the config's `quantization_config` does not say."""
    own = config.get("quantization_config") or {}
    for name, method in QUANTISER_FILES.items():
        is_its = isinstance(own, dict) and own.get("quant_method", method) == method
        if is_its and name in source.files():
            settings = {"quant_method": method} | read_json(source.fetch([name]) / name) | own
            return config | {"quantization_config": settings}
    return config


def may_be_quantised(source: Source) -> bool:
    """For a local folder, without the cost of interpreting its config."""
    return any(
        file.name in QUANTISER_FILES
        or (file.name == "config.json" and b"quant" in file.read_bytes())
        for file in source.local_files()
    )
