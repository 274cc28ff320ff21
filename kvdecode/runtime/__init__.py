"""From a manifest to a live runner. Nothing else imports the native core."""

from kvdecode._core import NO_TOKEN, UNSOUND, Sampler, logprobs
from kvdecode.runtime.export import Embedding, ExportRunner, rehearse
from kvdecode.runtime.options import Options
from kvdecode.runtime.paged import PagedRunner
from kvdecode.runtime.runner import Limits, Row, Runner
from kvdecode.runtime.session import Session

__all__ = [
    "NO_TOKEN",
    "UNSOUND",
    "Embedding",
    "ExportRunner",
    "Limits",
    "Options",
    "PagedRunner",
    "Row",
    "Runner",
    "Sampler",
    "Session",
    "logprobs",
    "rehearse",
]
