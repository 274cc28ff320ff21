import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.graphs.signature import Signature
from kvdecode.runtime.runner import Row

PAGE_TOKENS: int
NO_TOKEN: int
UNSOUND: int
RACE_COLUMNS: int

def load_ort(library: os.PathLike[str], /) -> str:
    """Load ONNX Runtime, once, and return its version."""

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def has_fast_words() -> bool: ...
def choose_instruction_set(name: str, /) -> None: ...
def read_bandwidth(threads: int, size: int, /) -> float: ...
def arithmetic_peak(threads: int, kind: str, /) -> float:
    """Multiply-adds a second, of "fp32", "int16" or "int8" values, with the kernels in use."""

def logprobs(
    logits: NDArray[np.float32], token: int, count: int, /
) -> tuple[float, list[tuple[int, float]]]:
    """A token's log-probability, and the `count` best tokens with theirs."""

class TruncationTrap:
    """While it lives, what is cut off these mapped files reads as zeros, and kills nobody."""

    def __init__(self, files: Sequence[os.PathLike[str]], /) -> None: ...
    @property
    def fired(self) -> bool: ...

class Rule:
    """Biases or bans for the next token, by the tokens so far. Samplers can share one."""

class PhraseBias(Rule):
    """Biases the last token of each phrase, wherever the rest of that phrase has just come."""

    def __init__(self, phrases: Sequence[tuple[Sequence[int], float]], /) -> None: ...

class NoRepeat(Rule):
    """Bans each token that would end a second run of the same `size` tokens."""

    def __init__(self, size: int, /) -> None: ...

class BanAt(Rule):
    def __init__(self, position: int, banned: Sequence[int], /) -> None: ...

class Sampler:
    reads_logits: bool
    """The request needs its logits on the host, so a GPU must not draw for it."""

    def __init__(
        self,
        prompt: Sequence[int],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: Mapping[int, float],
        min_tokens: int,
        stop_ids: Sequence[int],
        seed: int,
        rules: Sequence[Rule] = ...,
        yielding_rules: Sequence[Rule] = ...,
        logprobs: int | None = None,
    ) -> None:
        """`yielding_rules` give way where they would ban all that the mask allows."""

    def draw(self, logits: NDArray[np.float32], /) -> int:
        """The token for the current position, or `NO_TOKEN`. It changes nothing."""

    def accept(self, token: int, /) -> None: ...
    def allow(self, mask: NDArray[np.uint8] | None, /) -> None:
        """From now on, draw only tokens whose bit is set, lowest bit first. None allows all."""

    def biases(self, vocab_size: int, /) -> dict[int, float]:
        """What the current position adds to logits, as a GPU is told it."""

    @property
    def drawn_logprobs(self) -> list[tuple[int, float]]:
        """If a GPU drew at this position: its token, and then the `logprobs` best ones."""

class Gpu:
    def start(self, mover: bytes, /) -> None:
        """Must come before any use with ONNX Runtime. See csrc/device/gpu.h."""

    def load_kernels(self, image: bytes, /) -> None:
        """Those of csrc/cuda. An empty image unloads them."""

    def wait(self) -> None: ...
    def free_memory(self) -> int | None: ...
    @property
    def has_kernels(self) -> bool: ...
    @property
    def downloaded(self) -> int:
        """Bytes that have come to the host."""

class GpuLogits:
    """Logits that no model made, for checking and timing the sampling kernel."""

    def __init__(self, gpu: Gpu, rows: NDArray[np.float32], /) -> None: ...
    def draw(self, samplers: Sequence[Sampler], /) -> list[int]: ...

def plugin_gpu(provider: str, library: os.PathLike[str], capture_option: str, /) -> Gpu: ...
def cuda_gpu(
    index: int, runtime: os.PathLike[str] | str, driver: os.PathLike[str] | str, /
) -> Gpu: ...

class NativeSession:
    def __init__(
        self,
        graph: os.PathLike[str] | bytes,
        threads: int,
        optimize: bool = False,
        config: Mapping[str, str | bytes] = ...,
        gpu: Gpu | None = None,
        capture: bool = False,
        ort_threads: int = 1,
    ) -> None:
        """`threads` are kvdecode's own, which run its stages and draw a batch's tokens."""

    def placements(self) -> list[tuple[str, str]]:
        """Each node's operator and provider."""

    @property
    def captures(self) -> bool: ...
    @property
    def capture_fault(self) -> str:
        """Why it stopped capturing, if it did."""

    @property
    def captured_runs(self) -> int: ...
    def run(
        self, feeds: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> list[NDArray[Any]]: ...

class NativeRunner:
    def step(self, rows: Sequence[Row], ahead: bool = False) -> list[int]:
        """Each row gives its token, `NO_TOKEN` if none was drawn, or `UNSOUND`."""

    @property
    def is_ahead(self) -> bool: ...
    def logits(self) -> NDArray[np.float32]:
        """A view of the buffer that each step fills with its results."""

    def page(self, cache: int, number: int, /) -> NDArray[np.uint8]:
        """A view on the CPU, and a copy from a GPU."""

    def write_page(self, cache: int, number: int, cells: NDArray[np.uint8], /) -> None: ...
    def copy_page(self, source: int, target: int, of_windows: bool, /) -> None: ...
    @property
    def caches(self) -> int: ...
    @property
    def kv_allocations(self) -> int: ...
    @property
    def kv_bytes(self) -> int: ...

class NativePagedRunner(NativeRunner):
    def __init__(
        self,
        signature: Signature,
        session: NativeSession,
        pages: int,
        page_tokens: int,
        max_batch: int,
        max_results: int,
        window_pages: int = 0,
        slots: int = 0,
        owner: NativeRunner | None = None,
    ) -> None:
        """Each cache's shape is that of one page. With an `owner`, the caches are that runner's."""

class NativeDenseRunner(NativeRunner):
    def __init__(
        self,
        signature: Signature,
        sessions: Sequence[NativeSession],
        pages: int,
        banks: int,
        bank_tokens: int,
        max_results: int,
        slots: int,
        state_lanes: int,
    ) -> None: ...
    def set_hidden(self, rows: NDArray[np.float32], /) -> None:
        """For a graph that takes hidden states: the rows that the next step's tokens index."""
