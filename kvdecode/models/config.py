"""Checked access to the values in a `config.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from kvdecode.errors import ModelError
from kvdecode.models.ops import Activation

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
MAX_EXPERTS = 4096
MAX_TAPS = 16  # kMaxTaps in csrc/kernels/recurrent.h
_FLOAT32_RANGE = 1e-37, 1e38


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent. One that has no default is required."""

    values: Mapping[str, Any]
    where: str

    def get(self, key: str, default: object = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def with_defaults(self, **defaults: object) -> "Config":
        """For keys that are not there at all. A null stays, which is how a window is turned off."""
        return Config({**defaults, **self.values}, self.where)

    def with_values(self, **values: object) -> "Config":
        return Config({**self.values, **values}, self.where)

    def count(self, key: str, default: int | None = None, *, at_most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= at_most:
            self.invalid(key, f"an integer from 1 to {at_most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            self.invalid(key, "a positive number that float32 can hold")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not (isinstance(values, list) and len(values) == length):
            self.invalid(key, f"a list of {length} numbers")
        if not all(map(_is_positive, values)):
            self.invalid(key, "a list of positive numbers that float32 can hold")
        return values

    def per_layer(self, key: str, options: Sequence[T], default: Sequence[T]) -> Sequence[T]:
        """One of `options` for each layer, of which there are as many as in `default`."""
        values = self.get(key, list(default))
        if not isinstance(values, list) or len(values) < len(default):
            self.invalid(key, f"a list with an entry for each of {len(default)} layers")
        if any(value not in options for value in values):
            self.unsupported(key, f"Use a model in which it holds only {json.dumps(options)}.")
        return values[: len(default)]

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

    def whole(self, key: str, default: int, *, at_most: int = 2**31 - 1) -> int:
        """Like `count`, but it may be 0."""
        return 0 if self.get(key, default) == 0 else self.count(key, default, at_most=at_most)

    def indices(self, key: str, default: Sequence[int]) -> Sequence[int]:
        values = self.get(key, list(default))
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            self.invalid(key, "a list of integers")
        return values

    def require_plain_decoder(self) -> None:
        """The settings that transformers heeds in any family."""
        self.require("is_causal", True)
        self.require("is_encoder_decoder", False)
        self.require("add_cross_attention", False)
        self.require("pruned_heads", {})
        self.require("per_layer_config", {})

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


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _FLOAT32_RANGE[0] < value < _FLOAT32_RANGE[1]
