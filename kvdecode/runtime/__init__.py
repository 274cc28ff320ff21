"""From a manifest to a live runner. Nothing else imports the native core."""

from kvdecode._core import NO_TOKEN, UNSOUND, logprobs
from kvdecode.runtime.built import open_built
from kvdecode.runtime.device import Device, open_device
from kvdecode.runtime.export import Embedding, ExportRunner, rehearse
from kvdecode.runtime.machine import usable_memory
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.paged import PagedRunner
from kvdecode.runtime.runner import Limits, Row, Runner, dtype_named
from kvdecode.runtime.sampler import Sampler
from kvdecode.runtime.session import Session

__all__ = [
    "NO_TOKEN",
    "UNSOUND",
    "Device",
    "Embedding",
    "ExportRunner",
    "Limits",
    "MappedFiles",
    "Options",
    "PagedRunner",
    "Row",
    "Runner",
    "Sampler",
    "Session",
    "dtype_named",
    "logprobs",
    "open_built",
    "open_device",
    "rehearse",
    "usable_memory",
]
