"""A model on the device beside the same one on the CPU, and how their logits are compared."""

import os
from dataclasses import dataclass
from unittest import mock

import numpy as np

from kvdecode import LLM, SamplingParams

TOLERANCE = 0.04
"""Of `distance`. It allows for 16-bit arithmetic, and test_device_state.py has faults exceed it."""
MOST_KL = 0.02


def load(folder, device, form="", capture=True, **arguments):
    settings = {"KVDECODE_GPU_RUNNER": form, "KVDECODE_CAPTURE": str(int(capture))}
    with mock.patch.dict(os.environ, settings):
        return LLM(folder, device=device, **arguments)


def ids(count, seed):
    return np.random.default_rng([seed, count]).integers(3, 250, count).tolist()


def distances(got, expected):
    """Each row's root mean square error, as a share of the spread of its logits."""
    assert np.shape(got) == expected.shape
    return np.sqrt(np.square(got - expected).mean(-1)) / expected.std(-1)


def distance(got, expected):
    return distances(got, expected).max()


def divergence(got, expected):
    """The rows' mean KL."""
    q, p = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (np.array(got), expected))
    return (np.exp(p) * (p - q)).sum(-1).mean()


class Recording:
    """A generation whose tokens are given, and whose every row of logits is kept."""

    def __init__(self, prompt, count):
        self.prompt, self.tokens, self.rows = prompt, ids(count, sum(prompt)), []
        self.params = SamplingParams(
            max_tokens=count, ignore_eos=True, logits_processor=self._force
        )

    def _force(self, _ids, logits):
        self.rows.append(logits.copy())
        logits[self.tokens[len(self.rows) - 1]] = 1e4


@dataclass
class Pair:
    llm: LLM
    cpu: LLM

    @property
    def runner(self):
        return self.llm._loop.runner

    @property
    def downloaded(self):
        return self.runner.session.device.gpu.downloaded

    def compare(self, got, expected):
        error = distance(got, expected)
        assert error < TOLERANCE, error
        assert divergence(got, expected) < MOST_KL

    def check(self, recording):
        expected = self.cpu.logits(recording.prompt + recording.tokens[:-1])
        self.compare(recording.rows, expected[len(recording.prompt) - 1 :])

    def check_batch(self, *recordings):
        prompts, params = [r.prompt for r in recordings], [r.params for r in recordings]
        completions = self.llm.generate_batch(prompts, params)
        assert [c.error for c in completions] == [None] * len(completions)
        for recording in recordings:
            self.check(recording)
        return completions

    def check_context(self, context, count=3):
        recording = Recording(context.token_ids, count)
        context.generate(recording.params)
        self.check(recording)

    def check_conversation(self):
        """A long prompt, a ragged batch that shrinks to one row, and a second turn."""
        allocations = self.llm.stats().kv_allocations
        prompt = ids(40, 0)
        self.compare(self.llm.logits(prompt), self.cpu.logits(prompt))
        sizes = [(43, 3), (5, 7), (29, 5)]
        self.check_batch(*(Recording(ids(length, 1), count) for length, count in sizes))
        with self.llm.context() as context:
            for turn in (ids(12, 2), ids(36, 2)):
                context.append(turn)
                self.check_context(context)
        assert self.llm.stats().kv_allocations == allocations


class RoutedPair(Pair):
    """Rounding can decide a near tie between experts the other way, which moves a few rows far.
    So a conversation's rows are judged together.
    """

    def compare(self, got, expected):
        self._compared.append((got, expected))

    def check_conversation(self):
        self._compared = []
        super().check_conversation()
        for part in (self._compared[:1], self._compared[1:]):  # the prompt, and the decoded rows
            got, expected = map(np.concatenate, zip(*part, strict=True))
            assert np.quantile(distances(got, expected), 0.7) < TOLERANCE
            assert divergence(got, expected) < MOST_KL
