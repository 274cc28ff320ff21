"""The arguments that shape a runner, checked, and the sizes that follow from them."""

import re
import warnings
from dataclasses import dataclass
from typing import TypeVar

from kvdecode.errors import DeviceError, RequestError
from kvdecode.params import is_whole
from kvdecode.runtime.device import Device
from kvdecode.runtime.machine import usable_cores

T = TypeVar("T", bound=str)

_KV_DTYPES = ("auto", "fp32", "fp16", "bf16", "int16", "int8")
_DEVICE = re.compile(r"auto|cpu|webgpu|cuda(:[0-9]{1,4})?")
_MOST = {"max_length": 1 << 30, "max_batch": 1 << 14, "threads": 1 << 10}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    max_length: int | None = None
    max_batch: int | None = None
    kv_memory: int | str | None = None
    kv_dtype: str = "auto"
    threads: int | None = None
    spins: bool = True
    """Whether an export's threads stay awake between steps. Not if another model needs the cores.

    Built models share their threads, so it means nothing to them.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or not _DEVICE.fullmatch(self.device):
            raise DeviceError(f"device is {self.device!r}. Use auto, cpu, cuda, cuda:N or webgpu.")
        for name, most in _MOST.items():
            value = getattr(self, name)
            if value is not None and not (is_whole(value) and 1 <= value <= most):
                raise RequestError(
                    f"{name} must be a whole number from 1 to {most}, not {value!r}."
                )
        if self.kv_memory is not None:
            parse_size(self.kv_memory)
        if self.kv_dtype not in _KV_DTYPES:
            raise RequestError(
                f"kv_dtype is {self.kv_dtype!r}. Use one of: {', '.join(_KV_DTYPES)}."
            )

    def thread_count(self) -> int:
        return int(self.threads or usable_cores())

    def wanted_length(self, model_length: int) -> int:
        if self.max_length is not None and self.max_length > model_length:
            raise RequestError(
                f"max_length is {self.max_length}, but the model has only {model_length} positions."
            )
        return int(self.max_length or model_length)

    def choose_kv_dtype(self, possible: list[T]) -> T:
        """The first is the default."""
        if self.kv_dtype not in ("auto", *possible):
            raise RequestError(
                f"kv_dtype is {self.kv_dtype!r}, but this model's graph on this device takes only "
                f"{' or '.join(possible)}. Leave kv_dtype out."
            )
        return next(name for name in possible if self.kv_dtype in ("auto", name))

    def kv_budget(self, device: Device, sequence_bytes: int, sequences: int) -> int:
        """The bytes to reserve, for `sequences` that each take `sequence_bytes` at full length."""
        if self.kv_memory is not None:
            return parse_size(self.kv_memory)
        usual, most = device.kv_room()
        one = sequence_bytes if self.max_length else min(sequence_bytes, most)
        return max(min(sequences * sequence_bytes, usual), one)

    def divide_budget(
        self, device: Device, growing: int, fixed: int, sequences: int
    ) -> tuple[int, float]:
        """A sequence takes `growing` bytes at full length, and `fixed` bytes at any length.

        Returns the bytes for the first kind, and how many sequences the second kind is for.
        """
        budget = self.kv_budget(device, growing + fixed, sequences)
        if not fixed:
            return budget, 0
        if self.kv_memory is None:  # One long sequence must not leave room for no other.
            usual, most = device.kv_room()
            budget = max(budget, min(growing + min(sequences * fixed, usual), most))
        # Most sequences are short. But one of the length that was asked for comes first.
        share = fixed + max(budget - growing - fixed, 0) // 2
        share = max(share, 0 if self.max_length else budget // 4)
        count = min(max(share / fixed, budget / (growing + fixed)), sequences)
        return budget - int(count * fixed), count

    def cut_length(self, wanted: int, room: int, least_bytes: int) -> int:
        """The length of a sequence when the KV budget has room for so many tokens."""
        if room < 1:
            raise RequestError(f"kv_memory is too small: this model needs {least_bytes} bytes.")
        if self.max_length is not None and room < wanted:
            message = f"kv_memory holds {room} tokens, so max_length is cut from {wanted} to that."
            warnings.warn(message, stacklevel=2)
        return min(wanted, room)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "2GiB" and "500 MB"."""
    text = str(size) if isinstance(size, str) or is_whole(size) else ""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE)
    if not found:
        raise RequestError(f"kv_memory must be bytes or a size such as '2GiB', not {size!r}.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    count = int(float(number) * (1024 if binary else 1000) ** power)
    if count >= 1 << 46:
        raise RequestError(f"kv_memory is {size!r}, which is more than can be addressed.")
    return count
