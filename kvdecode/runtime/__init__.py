"""From a manifest to a live runner. Nothing else imports the native core."""

from kvdecode._core import NO_TOKEN, UNSOUND, Sampler, logprobs
from kvdecode.runtime.options import Options
from kvdecode.runtime.paged import PagedRunner
from kvdecode.runtime.runner import Limits, Row, Runner

__all__ = [
    "NO_TOKEN",
    "UNSOUND",
    "Limits",
    "Options",
    "PagedRunner",
    "Row",
    "Runner",
    "Sampler",
    "logprobs",
]
