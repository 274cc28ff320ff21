"""The public calls on a model."""

import os
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, Never, Self, overload

import numpy as np
from numpy.typing import NDArray

from kvdecode import runtime
from kvdecode.calibration_samples import calibration_for
from kvdecode.context import Context, Conversation, Home, Loops, restore
from kvdecode.engine import beams, calls, samples
from kvdecode.engine.draft_sources import open_speculator
from kvdecode.engine.engine import Engine
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.engine.task import Forward, Logits
from kvdecode.errors import RequestError
from kvdecode.loading import load
from kvdecode.params import Message, Prompt, SamplingParams, parted
from kvdecode.porting import check_names
from kvdecode.progress import progress
from kvdecode.results import Completion, Delta, Stats


class LLM:
    """A loaded model. It is thread-safe: calls from several threads share batches.

    `model` is a hub id, a folder, or an .onnx or .gguf file. docs/python.md describes the rest.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = "auto",
        calibration: str | os.PathLike[str] | None = None,
        device: str = "auto",
        max_length: int | None = None,
        max_batch: int | None = None,
        kv_memory: int | str | None = None,
        kv_dtype: str = "auto",
        threads: int | None = None,
        prefix_cache: bool = True,
        speculate: str | os.PathLike[str] | None = "auto",
        rewrite: bool = True,
        revision: str | None = None,
        variant: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        base: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            check_names(unknown, [*signature(LLM).parameters][:-1], "generate(), or SamplingParams")
        options = runtime.Options(
            device=device,
            max_length=max_length,
            max_batch=max_batch,
            kv_memory=kv_memory,
            kv_dtype=kv_dtype,
            threads=threads,
            spins=speculate in (None, "none", "auto", "self", "ngram"),
        )
        for name, flag in (("prefix_cache", prefix_cache), ("rewrite", rewrite)):
            if not isinstance(flag, bool):
                raise RequestError(f"{name} must be True or False, not {flag!r}.")
        if speculate is not None and not (speculate and isinstance(speculate, str | os.PathLike)):
            raise RequestError(
                'speculate must be "auto", "self", "ngram", None, '
                f"or a draft model's id or folder, not {speculate!r}."
            )
        loaded = load(
            model,
            options,
            precision=precision,
            calibration=calibration_for(
                model, calibration, threads, revision, tokenizer, base, variant
            ),
            rewrite=rewrite,
            revision=revision,
            variant=variant,
            tokenizer=tokenizer,
            base=base,
            adapters=_named(adapters),
            drafts=speculate in ("auto", "self"),
        )
        runner = loaded.runner
        if runner.name == "recompute":
            warnings.warn(
                f"{model} has no KV cache, so every token recomputes the whole sequence, which is "
                "slow. Export it with its past (optimum's task text-generation-with-past).",
                stacklevel=2,
            )
        self._prompts = Prompts(loaded, runner.limits.max_length)
        speculator = None
        if speculate is not None and speculate != "none":
            beside = replace(options, device=runner.device, max_length=None, kv_dtype="auto")
            load_draft = partial(load, options=beside, precision=precision, rewrite=rewrite)
            speculator = open_speculator(speculate, loaded, beside, load_draft, prefix_cache)
        self._loop = Loop(runner, prefix_cache and runner.hidden_size is None, speculator)
        self._loops = Loops(Home(self._loop, self._prompts), loaded.load_decoder)
        self._is_calibrated = calibration is not None
        self.engine = Engine(self._loop, self._prompts)

    @property
    def adapters(self) -> list[str]:
        """The names that a request's `adapter` can have."""
        return [name for name in self._prompts.adapters if name is not None]

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> Completion:
        """Complete one prompt, or raise the request's error.

        `settings` are fields of `SamplingParams` and, with messages, `tools`, `template_args` and
        `continue_final_message`.
        """
        task = calls.request(self._prompts, prompt, params, settings, deque(), streaming=False)
        completion = calls.generate(self._loop, task)
        self._warn_of_silence([prompt], [completion])
        return completion

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Any
    ) -> Generator[Delta, None, None]:
        """Like `generate`, a token at a time. Closing the iterator cancels the request."""
        outbox: deque[Delta] = deque()
        task = calls.request(self._prompts, prompt, params, settings, outbox, streaming=True)
        return calls.deltas(self._loop, [task], outbox)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Complete many prompts, in order. `params` is one for all, or one for each.

        Invalid input raises before any work. A request that fails later carries its `error`.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError("generate_batch takes a list of prompts. For one, use generate.")
        prompts = list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts but {len(each)} params.")

        requests = ((prompt, own, settings) for prompt, own in zip(prompts, each, strict=True))
        completions = {}
        with (
            closing(self.engine.complete(requests)) as results,
            progress("Generating", len(prompts)) as advance,
        ):
            for index, result in results:
                if isinstance(result, Exception):
                    result.args = (f"Prompt {index}: {result}",)
                    raise result from None
                completions[index] = result
                advance(1)
        in_order = [completions[index] for index in range(len(prompts))]
        self._warn_of_silence(prompts, in_order)
        return in_order

    @overload
    def generate_many(
        self, prompt: Prompt, n: int, params: SamplingParams | None = None, **settings: Any
    ) -> list[Completion]: ...
    @overload
    def generate_many(
        self,
        prompt: Sequence[Prompt],
        n: int,
        params: SamplingParams | None = None,
        **settings: Any,
    ) -> list[list[Completion]]: ...
    def generate_many(
        self, prompt: Any, n: int, params: SamplingParams | None = None, **settings: Any
    ) -> list[Completion] | list[list[Completion]]:
        """`n` samples from one reading of the prompt. For a list of prompts, a list for each.

        It samples even if the model is greedy by default. Errors are as in `generate_batch`.
        """
        is_list = isinstance(prompt, list | tuple) and all(
            isinstance(each, str | Sequence | np.ndarray) for each in prompt
        )
        given, (params, chat) = prompt if is_list else [prompt], parted(params, settings)
        groups = samples.generate_many(self._loop, self._prompts, given, n, params, chat)
        self._warn_of_silence([each for each in given for _ in range(n)], [*chain(*groups)])
        return groups if is_list else groups[0]

    def beam_search(
        self,
        prompt: Prompt,
        width: int,
        params: SamplingParams | None = None,
        *,
        length_penalty: float = 1.0,
        **settings: Any,
    ) -> list[Completion]:
        """The `width` best completions that so many beams find, best first, each with a `score`."""
        arguments = width, length_penalty, *parted(params, settings)
        found = beams.beam_search(self._loop, self._prompts, prompt, *arguments)
        self._warn_of_silence([prompt], found[:1])
        return found

    def logits(self, prompt: Prompt, *, adapter: str | None = None) -> NDArray[np.float32]:
        """The logits after each of the prompt's tokens, as [tokens, vocabulary]."""
        return calls.logits(self._loop, self._whole(prompt, adapter), 0)

    def score(self, prompt: Prompt, *, adapter: str | None = None) -> NDArray[np.float32]:
        """The log-probability of each of the prompt's tokens after the first."""
        sequence = self._whole(prompt, adapter)
        ids = sequence.tokens
        scores = np.empty(len(ids) - 1, np.float32)

        def take(position: int, logits: Logits) -> None:
            scores[position], _ = runtime.logprobs(logits, ids[position + 1], 0)

        if len(scores):
            calls.read(self._loop, [Forward(sequence, 0, len(scores), take)])
        return scores

    def context(self, *, cache_salt: str | None = None, adapter: str | None = None) -> Context:
        """An empty sequence to build on."""
        params = SamplingParams(cache_salt=cache_salt, adapter=adapter)
        sequence = TokenSequence([], self._prompts.namespace(params))
        self._loop.edit(lambda: self._loop.scheduler.keep(sequence))
        return Context(self._loops, self._loops.main, sequence, Conversation())

    def restore(
        self,
        path: str | os.PathLike[str],
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Context:
        """The context that `Context.save` wrote with this model.

        It has the adapter that it had, which must be loaded, and be `adapter` if that is given.
        """
        params = SamplingParams(cache_salt=cache_salt, adapter=adapter)
        return restore(self._loops, Path(path), params, self._is_calibrated)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Message] | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        return self._prompts.encode(
            prompt, tools, template_args, continue_final_message, any_length=True
        )

    def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        if not isinstance(ids, Iterable):
            raise RequestError(f"detokenize takes a list of token ids, not {type(ids).__name__}.")
        checked = self._prompts.check_ids(ids, "The list")
        return self._prompts.tokenizer.decode(checked, skip_special_tokens)

    def stats(self) -> Stats:
        return self._loop.stats()

    def close(self) -> None:
        """Cancel every request, and free the model's memory."""
        self._loops.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _warn_of_silence(self, prompts: Sequence[Prompt], completions: list[Completion]) -> None:
        pairs = zip(prompts, completions, strict=True)
        if why := next(
            filter(None, (calls.explain_silence(self._prompts, *it) for it in pairs)), None
        ):
            warnings.warn(f'{why} Pass [{{"role": "user", "content": text}}].', stacklevel=3)

    def _whole(self, prompt: Prompt, adapter: str | None) -> TokenSequence:
        ids = self._prompts.started(self._prompts.encode(prompt))
        self._prompts.check_length(len(ids))
        return TokenSequence(ids, self._prompts.namespace(SamplingParams(adapter=adapter)))


def _named(adapters: object) -> dict[str | None, str | os.PathLike[str]]:
    if adapters is None:
        return {}
    if not isinstance(adapters, Mapping) or not all(
        name and isinstance(name, str) and path and isinstance(path, str | os.PathLike)
        for name, path in adapters.items()
    ):
        raise RequestError(
            f"adapters must map names to adapters' folders or hub ids, not {adapters!r:.200}."
        )
    return dict(adapters)


def engine_of(llm: LLM) -> Engine:
    """For the calls that wrap an `LLM`, which are easily given a model's name."""
    if not isinstance(llm, LLM):
        raise RequestError(f"llm must be an LLM, not {type(llm).__name__}. Pass LLM(model).")
    return llm.engine
