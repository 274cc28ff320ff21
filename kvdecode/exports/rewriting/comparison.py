"""Compare a rewritten model's logits with the original graph's."""

import copy
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from kvdecode import runtime
from kvdecode.exports.probing.numpy_runner import cache_shape
from kvdecode.exports.probing.repairs import declare_honestly, keep_whole_caches
from kvdecode.exports.probing.tolerance import distance
from kvdecode.exports.rewriting.decoder import Decoder
from kvdecode.exports.rewriting.refusal import require
from kvdecode.exports.rewriting.trace import Program, Trace
from kvdecode.weights.rows import Array

_TOKENS = 96
_DECODED = 4
"""The last tokens go through the rewritten model one at a time."""


class Probe:
    def __init__(self, program: Program, decoder: Decoder, threads: int) -> None:
        """`program` is the graph that starts a sequence."""
        self._program, self._threads = program, threads
        count = min(_TOKENS, decoder.switch or decoder.spec.max_length)
        self._ids = np.random.default_rng(0).integers(decoder.spec.vocab_size, size=count)
        self._exact = self._original(exact=True)
        require(np.isfinite(self._exact).all(), "its own logits are not finite")
        self._own = 0.0
        if "MatMulNBits" in program.graph.ops:
            self._own = _divergence(self._exact, self._original(exact=False))

    def compare(self, folder: Path) -> tuple[bool, str]:
        """Whether the built model may stand in for the original, and the figures that say so."""
        logits = self._rewritten(folder)
        apart = distance(self._exact, logits)
        close = apart <= (1e-3 if self._program.is_single else 3e-2)
        if self._own:
            ours = _divergence(self._exact, logits)
            text = f"a KL divergence of {ours:.1e}, where the export's own is {self._own:.1e}"
            # The export's own may be smaller than the rounding of its floats.
            if ours <= 2 * self._own or not close:
                return ours <= 2 * self._own, text
        return close, f"logits that differ by {apart:.1e} of their spread"

    def _original(self, *, exact: bool) -> Array:
        program = self._program
        graph, signature = program.graph, program.signature
        model = copy.deepcopy(graph.model)
        declare_honestly(model, graph, free_sizes=False)
        keep_whole_caches(model)
        trace = Trace(program, 3, 0)
        trace.flow(signature.call.output)
        for node in model.graph.node:
            if node.output[0] in trace.prunings:
                _keep_every_token(node)
            for attribute in node.attribute:
                if exact and attribute.name == "accuracy_level":
                    attribute.i = 0
        caches = [cache for cache in signature.caches if cache.past in graph.inputs]
        pasts = {cache.past: np.zeros(cache_shape(cache, 0), cache.dtype) for cache in caches}
        session = runtime.Session(model.SerializeToString(), self._threads, graph.data_folder)
        (logits,) = session.run(program.feeds(self._ids, 0) | pasts, [signature.call.output])
        return logits.reshape(len(self._ids), -1).astype(np.float32)

    def _rewritten(self, folder: Path) -> Array:
        ids, rows = self._ids.tolist(), []
        options = runtime.Options(max_length=len(ids), threads=self._threads)
        with closing(runtime.open_built(folder, options)) as runner:
            limits, position = runner.limits, 0
            pages = list(range(-(-len(ids) // limits.page_tokens)))
            while position < len(ids):
                most = min(limits.step_tokens, limits.step_results, len(ids) - position - _DECODED)
                chunk = ids[position : position + max(most, 1)]
                runner.step([runtime.Row(chunk, position, pages, len(chunk))])
                rows.append(runner.logits[: len(chunk)].copy())
                position += len(chunk)
        return np.concatenate(rows)


def _keep_every_token(node: onnx.NodeProto) -> None:
    """Undo a node that picks the last token of a batch of one."""
    del node.attribute[:]  # A Gather now picks the last sequence.
    if node.op_type == "Slice":
        node.op_type = "Identity"
        del node.input[1:]


def _divergence(expected: Array, found: Array) -> float:
    """The mean KL divergence between rows of logits."""

    def logprobs(row: Array) -> Array:
        shifted = row.astype(np.float64) - row.max()
        result: Array = shifted - np.log(np.exp(shifted).sum())
        return result

    pairs = zip(map(logprobs, expected), map(logprobs, found), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
