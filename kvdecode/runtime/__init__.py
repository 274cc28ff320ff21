"""From a signature to a live runner. Nothing else imports the native core."""

from kvdecode._core import NO_TOKEN, UNSOUND, logprobs
from kvdecode.runtime.built import open_built
from kvdecode.runtime.dense import DenseRunner, Embedding, rehearse
from kvdecode.runtime.device import Device, GpuSettings, cpu_instead, open_device
from kvdecode.runtime.library import has_fast_words
from kvdecode.runtime.machine import usable_memory
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import Identity, Limits, Row, Runner
from kvdecode.runtime.sampler import Sampler
from kvdecode.runtime.session import Session
from kvdecode.runtime.warm_up import warmed_up

__all__ = [
    "NO_TOKEN",
    "UNSOUND",
    "DenseRunner",
    "Device",
    "Embedding",
    "GpuSettings",
    "Identity",
    "Limits",
    "MappedFiles",
    "Options",
    "Row",
    "Runner",
    "Sampler",
    "Session",
    "cpu_instead",
    "has_fast_words",
    "logprobs",
    "open_built",
    "open_device",
    "rehearse",
    "usable_memory",
    "warmed_up",
]
