"""csrc/sampling again, over the array API, so that logits can stay on the device that made them.

Two things go beyond the standard, and numpy and CuPy have both: `tolist`, and assignment through
an array of indices. Nothing here reads a value from the device before that one `tolist`.
"""

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from kvdecode._core import NO_TOKEN, RACE_COLUMNS, UNSOUND
from kvdecode.errors import DeviceError
from kvdecode.runtime.sampler import Sampler

Array: TypeAlias = Any
DeviceSampler: TypeAlias = Callable[[int, int, Sequence[Sampler]], list[int]]
"""From the device address of float32 logits, the vocabulary's size and a sampler for each row."""

_SLAB = 1 << 23
"""The most logits that are sampled together. Each takes some 50 bytes of scratch memory."""


@np.errstate(all="ignore")
def draw(xp: Any, logits: Array, samplers: Sequence[Sampler]) -> list[int]:
    """Each row's token, `NO_TOKEN` or `UNSOUND`. Neither the logits nor the samplers change."""
    most = xp.max(logits, axis=1)
    sound = (xp.min(logits, axis=1) < most) & (most < math.inf)
    edited = _rule_out(xp, _edit(xp, logits, samplers), samplers)
    if edited is not logits:
        most = xp.max(edited, axis=1)
    tokens = xp.argmax(edited, axis=1)

    step = max(1, _SLAB // logits.shape[1])
    for start in range(0, len(samplers), step):
        rows = slice(start, min(start + step, len(samplers)))
        if any(sampler.temperature for sampler in samplers[rows]):
            tokens[rows] = _sample(xp, edited[rows, :], most[rows], tokens[rows], samplers[rows])

    if edited is not logits:
        tokens = xp.where(most > -math.inf, tokens, NO_TOKEN)
    ids: list[int] = xp.where(sound, tokens, UNSOUND).tolist()
    return ids


def _edit(xp: Any, logits: Array, samplers: Sequence[Sampler]) -> Array:
    """The logits after biases, bans, penalties and `min_tokens`: a copy, unless there are none."""
    vocab = logits.shape[1]
    edits = (sampler.edits(vocab, row * vocab) for row, sampler in enumerate(samplers))
    found = [rows for rows in edits if rows is not None]
    if not found:
        return logits
    table = xp.asarray(np.concatenate(found))
    places = xp.asarray(table[:, 0], dtype=xp.int64)
    amounts = xp.asarray(table[:, 1:], dtype=xp.float32)
    bias, repetition, penalty = (amounts[:, column] for column in range(3))
    flat = xp.asarray(xp.reshape(logits, (-1,)), copy=True)
    values = flat[places] + bias
    flat[places] = xp.where(values > 0, values / repetition, values * repetition) - penalty
    return xp.reshape(flat, logits.shape)


def _rule_out(xp: Any, logits: Array, samplers: Sequence[Sampler]) -> Array:
    """The logits after the masks, which go to the device as bits: a copy, unless there are none."""
    masks = [sampler.mask() for sampler in samplers]
    if all(mask is None for mask in masks):
        return logits
    rows, vocab = logits.shape
    width = -(-vocab // 8)
    table = np.zeros((rows, width), np.uint8)
    for row, mask in zip(table, masks, strict=True):
        if mask is None:
            row[:] = 0xFF
        else:
            row[: len(mask)] = mask[:width]
    bits = (xp.asarray(table)[:, :, None] >> xp.arange(8, dtype=xp.uint8)) & 1
    return xp.where(xp.reshape(bits, (rows, -1))[:, :vocab] != 0, logits, -math.inf)


def _sample(xp: Any, logits: Array, most: Array, best: Array, samplers: Sequence[Sampler]) -> Array:
    """Applies top-k, top-p and min-p in that order, and what is left races."""
    vocab = logits.shape[1]
    settings = np.array([_settings(sampler, vocab) for sampler in samplers], np.float64)
    table = xp.asarray(settings)
    factor, top_k, top_p, min_p = (table[:, i : i + 1] for i in range(4))
    factor = xp.asarray(factor, dtype=xp.float32)

    def weigh(values: Array) -> Array:
        return xp.exp((values - most[:, None]) * factor)

    weights = weigh(logits)
    sampling = [sampler for sampler in samplers if sampler.temperature]
    if any(0 < sampler.top_k < vocab or sampler.top_p < 1 for sampler in sampling):
        width = int(settings[:, 1].max())
        ranked = xp.sort(logits, axis=1)[:, ::-1][:, :width]
        top_k = xp.asarray(top_k, dtype=xp.int64)
        kept = xp.where(xp.arange(width) < top_k, weigh(ranked), 0)
        mass = xp.cumulative_sum(kept, axis=1, dtype=xp.float64)
        # A parallel sum need not stay level over zeros, so the mass alone could pass top-k.
        last = xp.minimum(_count(xp, mass < top_p * mass[:, -1:]), top_k - 1)
        weights = xp.where(_ranks_up_to(xp, logits, ranked, last), weights, 0)
    if any(sampler.min_p for sampler in sampling):
        weights = xp.where(weights < min_p, 0, weights)

    drawn = _race(xp, weights, [sampler.key() for sampler in samplers])
    return xp.where((factor[:, 0] > 0) & (most < math.inf), drawn, best)


def _race(xp: Any, weights: Array, keys: Sequence[int]) -> Array:
    """As in csrc/sampling/race.h: the columns race by their sums, and then the winner's tokens."""
    batch, vocab = weights.shape
    if padding := -vocab % RACE_COLUMNS:
        weights = xp.concat([weights, xp.zeros((batch, padding), dtype=weights.dtype)], axis=1)
    rows = weights.shape[1] // RACE_COLUMNS
    times = _exponentials(xp, keys, RACE_COLUMNS + rows)
    sums = xp.sum(xp.reshape(weights, (batch, rows, RACE_COLUMNS)), axis=1)
    column = xp.argmax(sums / times[:, :RACE_COLUMNS], axis=1)
    entrants = xp.take_along_axis(weights, column[:, None] + RACE_COLUMNS * xp.arange(rows), axis=1)
    return column + RACE_COLUMNS * xp.argmax(entrants / times[:, RACE_COLUMNS:], axis=1)


def _exponentials(xp: Any, keys: Sequence[int], count: int) -> Array:
    """For each key, from the start of its SplitMix64 sequence."""
    places = xp.arange(1, count + 1, dtype=xp.uint64)
    bits = xp.asarray(np.array(keys, np.uint64))[:, None] + places * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits = (bits ^ (bits >> 31)) >> 12
    return -xp.log((xp.asarray(bits, dtype=xp.float64) + 0.5) * 2.0**-52)


def _settings(sampler: Sampler, vocab: int) -> tuple[float, ...]:
    """What multiplies the logits (0 for a greedy row), top-k, top-p and min-p."""
    if not sampler.temperature:
        return 0, 1, 1, 0
    factor = min(max(1 / sampler.temperature, 1e-30), 1e30)
    top_k = min(sampler.top_k or vocab, vocab)
    return factor, top_k, sampler.top_p, sampler.min_p


def _ranks_up_to(xp: Any, logits: Array, ranked: Array, last: Array) -> Array:
    """Which tokens rank from 0 to `last`. Of equal ones, lower ids rank first."""
    cut = xp.take_along_axis(ranked, last, axis=1)
    tied = logits == cut
    room = last - _count(xp, ranked > cut) + 1
    turn = xp.cumulative_sum(xp.asarray(tied, dtype=xp.int32), axis=1, dtype=xp.int32)
    return (logits > cut) | (tied & (turn <= room))


def _count(xp: Any, mask: Array) -> Array:
    return xp.count_nonzero(mask, axis=1)[:, None]


def cupy_sampler(device: int, stream: int) -> DeviceSampler | None:
    """`draw` on a CUDA device, after all that is queued on `stream`. None without a working CuPy.

    The stream must outlive the sampler, and NVIDIA's libraries must be loaded already.
    """
    try:
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(device):
            borrowed = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
            queue = cupy.cuda.Stream.from_external(borrowed)
            with queue:
                _try_out(cupy)
    except Exception as error:  # a broken CuPy fails in its loader, its compiler or the driver
        if not (isinstance(error, ModuleNotFoundError) and error.name == "cupy"):
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            message = f"CuPy does not work, so logits are copied to the host to sample ({cause})"
            warnings.warn(message, stacklevel=2)
        return None

    def sample(address: int, vocab: int, samplers: Sequence[Sampler]) -> list[int]:
        if not samplers:
            return []
        try:
            with cupy.cuda.Device(device), queue:
                memory = cupy.cuda.UnownedMemory(address, len(samplers) * vocab * 4, None, device)
                pointer = cupy.cuda.MemoryPointer(memory, 0)
                logits = cupy.ndarray((len(samplers), vocab), cupy.float32, pointer)
                return draw(cupy, logits, samplers)
        except MemoryError as error:
            cure = "Lower kv_memory or max_batch."
            raise DeviceError(f"cuda:{device} has no memory left to sample in. {cure}") from error
        except RuntimeError as error:
            raise DeviceError(f"Sampling failed on cuda:{device}: {error}") from error

    return sample


def _try_out(cupy: Any) -> None:
    """CuPy compiles kernels on first use, so only a draw with every setting shows that it works."""
    sampler = Sampler(
        [0, 7],
        temperature=2,
        top_k=6,
        top_p=0.9,
        min_p=0.1,
        repetition_penalty=2,
        presence_penalty=0,
        frequency_penalty=0,
        logit_bias={1: 5},
        min_tokens=0,
        stop_ids=[],
        seed=0,
    )
    sampler.allow(np.array([0b1011_1110], np.uint8))
    logits = np.array([range(8), range(8, 0, -1)], np.float32)
    if draw(cupy, cupy.asarray(logits), [sampler] * 2) != [sampler.draw(row) for row in logits]:
        raise DeviceError("it draws other tokens than the CPU")
