"""Checked access to the values in a `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from kvdecode.architectures.spec import Activation
from kvdecode.errors import ModelError

T = TypeVar("T")

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
MAX_LAYERS = 4096
MAX_HEAD_SIZE = 512  # kMaxHeadSize in csrc/kernels/attention.h
_FLOAT32_RANGE = 1e-37, 1e38


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent. One that has no default is required."""

    values: Mapping[str, Any]
    where: str

    def get(self, key: str, default: object = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, at_most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= at_most:
            self.invalid(key, f"an integer from 1 to {at_most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not _FLOAT32_RANGE[0] < value < _FLOAT32_RANGE[1]:
            self.invalid(key, "a positive number that float32 can hold")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            self.unsupported(key, f"Use a model with one of: {', '.join(options)}.")
        return options[value]

    def require(self, key: str, neutral: object) -> None:
        """Refuse a setting that changes the maths unless it has its neutral value."""
        if self.get(key, neutral) != neutral:
            self.unsupported(key, f"Use a model in which it is {json.dumps(neutral)}.")

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise ModelError(
            f"{self.where}: {self._show(key)}, but it must be {expected}. "
            "Correct the file or fetch the model again."
        )

    def unsupported(self, key: str, advice: str) -> NoReturn:
        raise ModelError(f"{self.where}: {self._show(key)}, which is not supported. {advice}")

    def _show(self, key: str) -> str:
        value = self.get(key)
        return f"{key} is {'missing' if value is None else json.dumps(value)[:200]}"
