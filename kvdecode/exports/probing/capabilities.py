"""Find the fastest ways to feed an export that still give the right outputs.

These probes go through the real runner, and compare it with plain feeding, a sequence at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.probing.cache_inputs import batch_axes
from kvdecode.exports.probing.numpy_runner import sample_tokens
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.thresholds import Hazard
from kvdecode.exports.probing.tolerance import Noise, distance
from kvdecode.graphs.signature import Signature
from kvdecode.weights.rows import Array

_LONGEST = 40
"""Enough padding for a wrong position or an unmasked column to stand out from rounding."""
_DECODED = 2
_SCANS = {"LinearAttention", "CausalConvWithState", "Scan", "Loop"}
_MANY_BLOCKS = 280
"""More tokens than the largest usual block, which is Mamba-2's 256."""
_SHORT_RUN = 32


class Probes:
    def __init__(
        self, pieces: list[RepairedGraph], signature: Signature, noise: Noise, measured: float
    ) -> None:
        self._graph, self._noise = pieces[0].graph, noise
        self._sessions = [piece.session() for piece in pieces]
        self._tolerance = min(noise.most, max(noise.usual, 4 * measured))
        self.notes: list[str] = []
        longest = min(_LONGEST, signature.ceiling(0) - _DECODED - 1)
        one, other = sample_tokens(self._graph, signature.call, longest + _DECODED)
        # The longest is neither first nor last, or a length taken from that row would be right.
        self._sequences = [other[: 1 + _DECODED], one, other[-longest // 4 - _DECODED :]]
        self._expected = [self._feed(signature, tokens) for tokens in self._sequences]

    def improve(self, signature: Signature, hazards: frozenset[Hazard]) -> Signature:
        """`hazards` show only near a switch, which these few tokens do not reach."""
        if signature.layout == "none":
            return signature
        may_share = "GroupQueryAttention" in self._graph.ops and "measures the cache" not in hazards
        if signature.layout == "growing" and may_share:
            shared = replace(signature, layout="shared")
            if self._try(shared, self._in_turn, "One buffer as both past and present"):
                signature = shared
        if signature.starts_with_many and signature.call.fixed_tokens != 1:
            chunked = replace(signature, continues_with_many=True)
            if self._try(chunked, self._in_chunks, "Several tokens over a past"):
                signature = chunked
        signature = self._with_longest_run(signature)
        if self._noise.shares_scales:
            self.notes.append("Batches are not used: one sequence would change another's rounding.")
            return replace(signature, shares_scales=True)
        if "sums the batch" in hazards:
            self.notes.append("Batches are not used: the graph takes their sum for a length.")
            return signature
        for batched in self._batched(signature):
            if self._try(batched, self._together, "A batch of different lengths"):
                return batched
        return signature

    def _try(self, signature: Signature, probe: Callable[[Signature], float], what: str) -> bool:
        self.notes = [note for note in self.notes if not note.startswith(what)]
        try:
            error = probe(signature)
        except ModelError:
            self.notes.append(f"{what} fails, so it is not used.")
            return False
        is_right = error <= self._tolerance
        verdict = "is right" if is_right else f"is silently wrong by {error:.2%}, so it is not used"
        self.notes.append(f"{what} {verdict}.")
        return is_right

    def _with_longest_run(self, signature: Signature) -> Signature:
        """Tracing unrolls a scan over blocks of tokens, and keeps as many blocks as it saw."""
        is_unrolled = signature.states and not self._graph.ops & _SCANS
        count = min(_MANY_BLOCKS, signature.ceiling(0) - 1)
        if not is_unrolled or not signature.starts_with_many or signature.call.fixed_tokens:
            return signature
        tokens, _ = sample_tokens(self._graph, signature.call, count)
        size = _SHORT_RUN if signature.continues_with_many else 1
        expected = self._feed(signature, tokens, tuple(range(size, count - _DECODED, size)))

        def at_once(signature: Signature) -> float:
            return distance(
                expected[-_DECODED - 1 :], self._feed(signature, tokens)[-_DECODED - 1 :]
            )

        if self._try(signature, at_once, f"A run of {count - _DECODED} tokens"):
            return signature
        return replace(signature, longest_run=_SHORT_RUN)

    def _batched(self, signature: Signature) -> Iterator[Signature]:
        choices = [batch_axes(self._graph, each) for each in signature.caches]
        choices += [batch_axes(self._graph, each) for each in signature.states]
        if not all(choices):
            self.notes.append("The cache has no batch axis, so sequences take turns.")
        for axes in zip(*choices, strict=False):
            axis = iter(axes)
            caches = tuple(replace(cache, batch_axis=next(axis)) for cache in signature.caches)
            states = tuple(replace(state, batch_axis=next(axis)) for state in signature.states)
            yield replace(signature, caches=caches, states=states, batches=True)

    def _in_turn(self, signature: Signature) -> float:
        return distance(self._expected[1], self._feed(signature, self._sequences[1]))

    def _in_chunks(self, signature: Signature) -> float:
        tokens, expected = self._sequences[1], self._expected[1]
        quarter = len(tokens) // 4
        # Two tokens are fewer than a convolution spans, and state may fade within many.
        last = [len(tokens) - _DECODED - 2] * (bool(signature.states) and quarter > 2)
        got = self._feed(signature, tokens, cuts=(quarter, len(tokens) // 2, *last))
        return distance(expected, got[-len(expected) :])

    def _together(self, signature: Signature) -> float:
        numbered = list(enumerate(self._sequences))
        steps = [{n: _fed(tokens[:-_DECODED])} for n, tokens in numbered]
        steps += [{n: _fed(tokens[i][None]) for n, tokens in numbered} for i in range(-_DECODED, 0)]
        outputs = runtime.rehearse(signature, self._sessions, steps)
        got: Array = np.concatenate(outputs[-_DECODED:], axis=1)
        return max(map(distance, (rows[-_DECODED:] for rows in self._expected), got))

    def _feed(self, signature: Signature, tokens: Array, cuts: tuple[int, ...] = ()) -> Array:
        """The outputs for a prompt, cut at these places, and then for a few tokens one by one."""
        parts = np.split(tokens, [*cuts, *range(len(tokens) - _DECODED, len(tokens))])
        steps = [{0: _fed(part)} for part in parts if len(part)]
        outputs = runtime.rehearse(signature, self._sessions, steps)
        return np.concatenate([rows for (rows,) in outputs])


def _fed(tokens: Array) -> list[int] | Array:
    return tokens if tokens.ndim == 2 else [int(token) for token in tokens]
