"""The runners for graphs that take whole caches, not pages. See csrc/runner/dense_kv.h."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode import _core
from kvdecode.errors import DeviceError, RequestError
from kvdecode.graphs.signature import Cache, Signature
from kvdecode.runtime.device import Device
from kvdecode.runtime.options import Options
from kvdecode.runtime.runner import (
    PAGE_TOKENS,
    SLOTS_EACH,
    Identity,
    Limits,
    Row,
    Runner,
    kv_dtype_of,
    slot_bytes,
)
from kvdecode.runtime.session import Session, explaining_memory
from kvdecode.weights.formats import dtype_named

_DEFAULT_BATCH = 16
_CHUNK = 512
_WEBGPU_FUSED_CHUNK = 31  # its fused attention can be silently wrong from 32 new tokens
_RESULT_BYTES = 128 << 20
_REHEARSED_RESULTS = 48


class Embedding(int):
    """A row of hidden states in a token's place, so that the engine handles both alike."""

    row: NDArray[np.float32]

    def __new__(cls, row: NDArray[np.float32]) -> "Embedding":
        token = super().__new__(cls, -1)
        token.row = row
        return token


class DenseRunner(Runner):
    native: _core.NativeDenseRunner

    def __init__(
        self,
        signature: Signature,
        sessions: Sequence[Session],
        options: Options,
        identity: Identity,
    ) -> None:
        """A second session is that of `signature.start`."""
        session = sessions[0]
        if signature.caches:
            options.choose_kv_dtype([kv_dtype_of(signature)])
        limits, banks, bank_tokens = _plan(signature, options, session.device)
        longest_run = signature.longest_run
        if any(map(_fuses_on_webgpu, sessions)):
            _check_for_webgpu(signature, limits.max_length)
            longest_run = min(longest_run or _WEBGPU_FUSED_CHUNK, _WEBGPU_FUSED_CHUNK)
        if longest_run:
            limits.step_tokens = min(limits.step_tokens, longest_run)
            if not signature.continues_with_many:  # or each chunk would be run from the start
                signature = replace(signature, starts_with_many=False)
        with explaining_memory(session.device):
            native = _core.NativeDenseRunner(
                replace(signature, max_length=limits.max_length),
                sessions,
                limits.pages,
                banks,
                bank_tokens,
                limits.step_results,
                limits.slots,
                _state_lanes(signature, limits),
            )
        super().__init__(signature, session, options, identity, limits, native)

    @property
    def token_bytes(self) -> int:
        return sum(map(_token_bytes, self.signature.caches))

    def _step(self, rows: Sequence[Row], ahead: bool) -> list[int]:
        if self.hidden_size is None:
            return super()._step(rows, ahead)
        hidden: list[NDArray[np.float32]] = []
        indexed: list[Row] = []
        for row in rows:
            places = list(range(len(hidden), len(hidden) + len(row.tokens)))
            hidden += [token.row for token in row.tokens if isinstance(token, Embedding)]
            indexed.append(row._replace(tokens=places, sampler=None))
        self.native.set_hidden(np.stack(hidden))
        return self.native.step(indexed)

    def _views(self, cache: int, page: NDArray[np.uint8]) -> Iterator[tuple[str, NDArray[Any]]]:
        if cache == len(self.signature.caches):
            fed = page.view("float32" if self.hidden_size else "int32")
            yield "fed", fed.reshape(PAGE_TOKENS, -1)
            return
        declared = self.signature.caches[cache]
        cells = page.view(declared.dtype).reshape(_groups(declared), PAGE_TOKENS, -1)
        yield declared.past, cells.transpose(1, 0, 2)


def rehearse(
    signature: Signature,
    sessions: Sequence[Session],
    steps: Sequence[Mapping[int, list[int] | NDArray[np.float32]]],
) -> list[list[NDArray[np.float32]]]:
    """Try a signature on a small runner. Each step appends to some numbered sequences.

    Returns the outputs of each step's rows, or of a long row's last tokens. If the graph gives only
    the very last, that is all that is asked for, since more would feed the tokens one by one.
    """
    lengths = dict.fromkeys((number for step in steps for number in step), 0)
    longest = max(sum(len(step.get(number, ())) for step in steps) for number in lengths)
    options = Options(max_length=min(longest + 1, signature.max_length), threads=1)
    runner = DenseRunner(signature, sessions, options, Identity("", ""))
    each = -(-longest // PAGE_TOKENS)
    pages = {number: list(range(i * each, (i + 1) * each)) for i, number in enumerate(lengths)}

    last_only = (signature.start or signature.call).last_only
    outputs, slots = [], dict[int, int]()
    for step in steps:
        rows: list[Row] = []
        for number, fed in step.items():
            tokens: list[int] = fed if isinstance(fed, list) else list(map(Embedding, fed))
            results = 1 if last_only else min(len(tokens), _REHEARSED_RESULTS)
            rows.append(row := Row(tokens, lengths[number], pages[number], results))
            lengths[number] += len(tokens)
            if signature.states:  # Each sequence takes turns with two slots.
                slot, first = slots.get(number, -1), pages[number][0] // each * 2
                slots[number] = first + (slot == first)
                rows[-1] = row._replace(slot=slot, saves=[(lengths[number], slots[number])])
        runner.step(rows)
        ends = np.cumsum([row.results for row in rows])
        outputs.append(np.split(runner.logits[: ends[-1]].copy(), ends[:-1]))
    return outputs


def _fuses_on_webgpu(session: Session) -> bool:
    return session.device.name == "webgpu" and any(
        kind.endswith("Attention") and provider != "CPUExecutionProvider"
        for kind, provider in session.placements()
    )


def _check_for_webgpu(signature: Signature, max_length: int) -> None:
    """Refuse a graph that its fused attention would get wrong, however a prompt is cut."""
    fixed = max(call.fixed_tokens for call in (signature.call, signature.start) if call)
    too_many = f"gives wrong values for more than {_WEBGPU_FUSED_CHUNK} tokens at once"
    cure = "Use device='cpu', or the checkpoint that it was made from"
    if signature.caps_scores:
        fault, cure = "ignores the cap that this export puts on its scores", "Use device='cpu'"
    elif fixed > _WEBGPU_FUSED_CHUNK:
        fault = f"{too_many}, and this export always takes {fixed}"
    elif signature.layout == "none" and max_length > _WEBGPU_FUSED_CHUNK:
        fault = f"{too_many}, and this export has no cache, so it cannot be fed in parts"
    else:
        return
    raise DeviceError(f"WebGPU's attention {fault}. {cure}.")


def _token_bytes(cache: Cache) -> int:
    return math.prod(cache.shape) * dtype_named(cache.dtype).itemsize


def _groups(cache: Cache) -> int:
    return math.prod(cache.shape[: max(cache.time_axis, cache.batch_axis or 0)])


def _state_lanes(signature: Signature, limits: Limits) -> int:
    """The most sequences in one run."""
    lanes = min(max(limits.slots // SLOTS_EACH, 1), limits.max_batch)
    return lanes if signature.states else 1 << 30


def _plan(signature: Signature, options: Options, device: Device) -> tuple[Limits, int, int]:
    """Divide the KV budget between pages and banks. Returns the banks' number and tokens too."""
    token_bytes = max(sum(map(_token_bytes, signature.caches)), 4)
    regions = 1 if signature.layout == "shared" else 2
    padding = signature.least_past + signature.call.fixed_tokens

    def bank_for(length: int) -> int:
        return signature.window or length + padding

    def tokens_for(length: int) -> int:
        return -(-length // PAGE_TOKENS) * PAGE_TOKENS + regions * bank_for(length)

    if signature.why_limited and (options.max_length or 0) > signature.max_length:
        raise RequestError(f"max_length is {options.max_length}. {signature.why_limited}")
    length = options.wanted_length(signature.max_length)
    max_batch = int(options.max_batch or _DEFAULT_BATCH)
    sequences = max(max_batch, _DEFAULT_BATCH)
    fixed = (SLOTS_EACH + 3) * slot_bytes(signature)  # also its lanes, and a slot of zeros
    budget, shares = options.divide_budget(
        device, tokens_for(length) * token_bytes, fixed, sequences
    )
    budget //= token_bytes
    budget = min([budget, *(device.most_in_buffer(_token_bytes(c)) for c in signature.caches)])
    if budget < tokens_for(length):
        beside_bank = budget - regions * bank_for(0)
        room = beside_bank // (1 if signature.window else 1 + regions)
        least = tokens_for(PAGE_TOKENS) * token_bytes + fixed
        length = options.cut_length(length, room - room % PAGE_TOKENS, least)

    # A graph that batches needs one bank for decoding and one for prompts. Otherwise each
    # sequence would like its own.
    full = min(budget // tokens_for(length), max_batch + 1)
    banks = min(full, 2) if signature.batches else full
    bank_tokens = bank_for(length) * full // banks
    pages = (budget - regions * banks * bank_tokens) // PAGE_TOKENS

    chunk = _CHUNK if signature.continues_with_many and signature.layout != "none" else length
    if not signature.starts_with_many:
        chunk = PAGE_TOKENS
    prompt_results = min(max(_RESULT_BYTES // (4 * signature.width), 16), _CHUNK)
    sizes = (math.prod(s.shape) * dtype_named(s.dtype).itemsize for s in signature.states)
    most_slots = device.most_in_buffer(max(sizes, default=1)) - 1  # beside the slot of zeros
    limits = Limits(
        max_length=length,
        max_batch=max_batch,
        pages=pages,
        page_tokens=PAGE_TOKENS,
        step_tokens=chunk,
        step_results=max_batch + prompt_results,
        slots=min(int(shares * SLOTS_EACH), most_slots),
    )
    return limits, banks, bank_tokens
