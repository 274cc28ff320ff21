"""/metrics. Each app has a registry of its own, so that a process can hold several."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvdecode.llm import LLM
from kvdecode.results import Completion

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "running": "Sequences in the batch.",
    "waiting": "Sequences in the queue.",
    "pages": "Pages of the KV cache.",
    "pages_used": "Pages that sequences hold.",
    "pages_cached": "Free pages that the prefix cache can still serve.",
    "kv_bytes": "The size of the KV cache.",
}
_COUNTERS = {
    "steps": "Runs of the model.",
    "computed_tokens": "Tokens fed to the model.",
    "cached_tokens": "Prompt tokens that the prefix cache served.",
    "generated_tokens": "New tokens.",
    "preemptions": "Sequences that had to give up their pages.",
    "drafted_tokens": "Tokens guessed by speculation.",
    "accepted_tokens": "Guessed tokens that were right.",
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = CollectorRegistry()
        self.registry.register(self)
        count = partial(Counter, namespace="kvdecode", registry=self.registry)
        times = partial(Histogram, namespace="kvdecode", registry=self.registry, buckets=_SECONDS)
        self.refused = count("refused_requests", "Requests that met a full queue or full memory.")
        self._prompt_tokens = count("prompt_tokens", "Prompt tokens of ended sequences.")
        self._ended = count("sequences", "Sequences that ended.", ["finish_reason"])
        self._first_token = times(
            "time_to_first_token_seconds", "From submission to a sequence's first token."
        )
        self._duration = times("sequence_seconds", "From submission to a sequence's end.")

    def record(self, completion: Completion) -> None:
        self._ended.labels(completion.finish_reason).inc()
        self._prompt_tokens.inc(completion.prompt_tokens)
        self._duration.observe(completion.total_time)
        if completion.time_to_first_token is not None:
            self._first_token.observe(completion.time_to_first_token)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"kvdecode_{name}", meaning, getattr(stats, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"kvdecode_{name}", meaning, getattr(stats, name))
