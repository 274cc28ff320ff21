"""The token sequences that int4 is calibrated on: a user's text, or what the model writes."""

import hashlib
import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kvdecode import runtime
from kvdecode.engine.engine import Engine
from kvdecode.engine.loop import Loop
from kvdecode.engine.prompts import Prompts
from kvdecode.errors import RequestError
from kvdecode.files import open_text
from kvdecode.gguf_files import find_text
from kvdecode.loading import load
from kvdecode.params import SamplingParams
from kvdecode.progress import progress
from kvdecode.text import GenerationConfig
from kvdecode.weights import Calibration

SEQUENCES = 48
TOKENS = 192
_PASSAGES = 64
_PASSAGE_CHARACTERS = 4096


def calibration_for(
    model: str | os.PathLike[str],
    setting: str | os.PathLike[str] | None,
    threads: int | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    variant: str | None = None,
) -> Calibration | None:
    """What the `calibration` argument asks for. A file is read now, and the model only later."""
    if setting is None:
        return None
    if not isinstance(setting, str | os.PathLike) or setting == "" or "\0" in str(setting):
        raise RequestError(f"calibration must be 'self' or a text file, not {setting!r:.80}.")
    text = "" if setting == "self" else read_passages(Path(setting))
    # The CPU's int8 gives the same tokens at any thread count and in any batch.
    options = runtime.Options(device="cpu", max_batch=16, threads=threads)

    def sequences() -> list[list[int]]:
        loaded = load(
            model,
            options,
            precision="int8",
            revision=revision,
            variant=variant,
            tokenizer=tokenizer,
            base=base,
        )
        runner = loaded.runner
        with closing(Loop(runner, prefix_cache=False, speculator=None)) as loop:
            length = min(TOKENS, runner.limits.max_length)
            bare = GenerationConfig(loaded.config.bos_id, loaded.config.eos_ids)
            prompts = Prompts(replace(loaded, config=bare), length)
            given = _windows(prompts, text) if text else []
            return given + _sampled(loop, prompts, SEQUENCES - sum(map(len, given)) // length)

    other = find_text(tokenizer).origin().version if tokenizer is not None else None
    key = hashlib.sha256(json.dumps([text, other, SEQUENCES, TOKENS]).encode()).hexdigest()
    return Calibration(key, sequences, options.thread_count())


def read_passages(path: Path) -> str:
    """The text of a file, or evenly spaced passages of a large one."""
    passages: list[str] = []
    stride, name = 1, f"The calibration file {path}"
    with open_text(path, name, RequestError) as text:
        for index, passage in enumerate(iter(lambda: text.read(_PASSAGE_CHARACTERS), "")):
            if "\0" in passage:
                raise RequestError(f"{name} is not text. Give a text file, or 'self'.")
            if index % stride == 0:
                passages.append(passage)
            if len(passages) > _PASSAGES:
                passages, stride = passages[::2], stride * 2
    if not "".join(passages).strip():
        raise RequestError(f"{name} is empty. Give some text, or 'self'.")
    return "".join(passages)


def _windows(prompts: Prompts, text: str) -> list[list[int]]:
    """Evenly spaced runs of the text's tokens, each started as the tokenizer starts a prompt."""
    start = prompts.encode("")[:1]
    ids = prompts.encode(text, continues=True, any_length=True)
    step = max(prompts.max_length - len(start), 1)
    count = min(SEQUENCES, -(-len(ids) // step))
    firsts = (index * max(step, len(ids) // count) for index in range(count))
    return [[*start, *ids[first : first + step]][: prompts.max_length] for first in firsts]


def _sampled(loop: Loop, prompts: Prompts, count: int) -> list[list[int]]:
    """Draws from the model's own distribution, whatever its generation config prefers."""
    # A model treats position 0 unlike any other, so both BOS and ordinary tokens must be seen
    # there. Vocabularies list common tokens first, and the square favours those.
    firsts = [int(prompts.vocab_size * (index / count) ** 2) for index in range(count)]
    if (bos := prompts.config.bos_id) is not None and bos < prompts.vocab_size:
        firsts[::4] = [bos] * len(firsts[::4])
    if prompts.max_length == 1:
        return [[first] for first in firsts]
    params = SamplingParams(max_tokens=prompts.max_length - 1, temperature=1, ignore_eos=True)
    engine = Engine(loop, prompts)
    sequences = {engine.submit([first], params, seed=i): [first] for i, first in enumerate(firsts)}
    with progress("Sampling text", count * (prompts.max_length - 1)) as advance:
        while engine.pending:
            for delta in engine.step():
                if delta.completion is not None and delta.completion.error is not None:
                    raise delta.completion.error
                sequences[delta.request_id] += delta.token_ids
                advance(len(delta.token_ids))
    return list(sequences.values())
