"""The harness's three kinds of request, tokenized and cut as its transformers backend does."""

# mypy: disable-error-code="import-untyped"

import hashlib
import json
import logging
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Self

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

from kvdecode.engine.calls import CANCELLED
from kvdecode.engine.likelihoods import Pair
from kvdecode.errors import ContextOverflowError, ModelError, RequestError
from kvdecode.integrations import llm_options
from kvdecode.integrations.lm_eval import chat
from kvdecode.llm import LLM
from kvdecode.progress import progress

_log = logging.getLogger(__name__)


@register_model("kvdecode")
class KVDecodeLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a loaded `LLM`, or a model to load with the arguments in `loading`."""

    def __init__(
        self,
        pretrained: LLM | str | os.PathLike[str],
        *,
        add_bos_token: bool = True,
        template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        llm_options.check_names(loading)
        if isinstance(pretrained, LLM) and loading:
            raise RequestError(f"This LLM is already loaded. Give {', '.join(loading)} to LLM().")
        if not (think_end_token is None or type(think_end_token) in (str, int)):
            raise RequestError(f"think_end_token is text or a token id, not {think_end_token!r}.")
        if enable_thinking and think_end_token in (None, ""):
            raise RequestError(
                "With enable_thinking, the reasoning would be scored as the answer. Say what ends "
                "it, as in think_end_token='</think>'."
            )
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **loading)
        self.max_length = self.llm.stats().max_length
        self._tokenizer = self.llm.engine.prompts.tokenizer
        self._add_bos_token = add_bos_token
        self._template_args = {**(chat_template_args or {}), **(template_args or {})}
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        self._think_end = None if think_end_token == "" else think_end_token
        if isinstance(self._think_end, int) or (self._think_end or "").isdecimal():
            given = [int(str(self._think_end))]
            [self._think_end] = self.llm.engine.prompts.check_ids(given, "think_end_token")

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """The harness always adds a batch size of 1 and "cuda:0", unless it is told otherwise."""
        device = (additional_config or {}).get("device")
        arguments = {"device": "auto" if device in (None, "cuda:0") else device, **arg_dict}
        arguments.pop("trust_remote_code", None)  # That is for data sets. A model runs no code.
        if "pretrained" not in arguments:
            raise RequestError("Name the model: --model_args pretrained=MODEL")
        return cls(**arguments)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context is conditioned on."""
        config = self.llm.engine.prompts.config
        for token in (self._tokenizer.bos_id, self.eot_token_id, config.bos_id):
            if token is not None:
                return token
        raise ModelError(
            "This model has no BOS or EOS token, so a text's first token cannot be scored. "
            "Set bos_token in its tokenizer_config.json."
        )

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered requests, so it covers all that shapes them."""
        shape = [self._tokenizer.templates, self._tokenizer.named, self._template_args]
        return hashlib.sha256(json.dumps(shape, default=repr).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this with its results."""
        stats = self.llm.stats()
        names = ("runner", "device", "precision", "kv_dtype", "max_length")
        return {f"model_{name}": getattr(stats, name) for name in names}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token
        return self._tokenizer.encode(string, add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise RequestError(
                f"Only the default chat template can be used, not {chat_template!r}. "
                "Give apply_chat_template no name."
            )
        return chat.template_of(self._tokenizer) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return chat.render_chat(
            self._tokenizer, chat_history, self._template_args, new_turn=add_generation_prompt
        )

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_display: object
    ) -> list[tuple[float, bool]]:
        pairs = []
        for (_, text), context, tokens in requests:
            if len(tokens) > self.max_length:
                raise ContextOverflowError(
                    f"The continuation {text!r:.60} has {len(tokens)} tokens, but max_length is "
                    f"{self.max_length}. Raise max_length or kv_memory if the model allows more."
                )
            # The last token is predicted but never fed.
            pairs.append((self._cut(context, self.max_length + 1 - len(tokens)), tokens))
        results = {}
        for index, logprob, greedy in self._score(pairs):
            results[index] = logprob, greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, pairs = [], []
        for owner, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(owner)
                pairs.append(make_disjoint_window(window))
        totals, unscored = [0.0] * len(requests), Counter(owners)
        for index, logprob, _ in self._score(pairs):
            owner = owners[index]
            totals[owner] += logprob
            unscored[owner] -= 1
            if not unscored[owner]:
                args = requests[owner].args
                self.cache_hook.add_partial("loglikelihood_rolling", args, totals[owner])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prepared = (self._generation(*request.args) for request in requests)
        texts = [""] * len(requests)
        with (
            closing(self.llm.engine.complete(prepared)) as results,
            progress("Generating", len(requests)) as advance,
        ):
            for index, result in results:
                if isinstance(result, Exception):
                    raise result
                if result.finish_reason in ("error", "cancelled"):
                    raise result.error or RequestError(CANCELLED)
                args = requests[index].args
                answer = self._answer(result.token_ids)
                texts[index] = postprocess_generated_text(answer, args[1].get("until"), None)
                self.cache_hook.add_partial("generate_until", args, texts[index])
                advance(1)
        return texts

    def _answer(self, ids: list[int]) -> str:
        """What follows the thinking, decoded without its prompt as the harness's filters expect."""
        end, decode = self._think_end, self._tokenizer.decode
        if end is None:
            return decode(ids)
        if isinstance(end, int):
            return decode(ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids).lstrip()
        specials = self._tokenizer.backend.specials
        shown = [token for token in ids if specials.get(token, "") in end]
        return decode(shown, skip_special=False).rpartition(end)[2].lstrip()

    def _score(self, pairs: list[Pair]) -> Iterator[tuple[int, float, bool]]:
        with progress("Scoring", len(pairs)) as advance:
            for result in self.llm.engine.score(pairs):
                yield result
                advance(1)

    def _generation(self, context: str, given: Any) -> tuple[list[int], None, dict[str, Any]]:
        """A request for the engine, from the harness's context and settings."""
        settings = {"temperature": 0.0, **normalize_gen_kwargs(given)}
        del settings["do_sample"]  # The temperature now says as much.
        if settings.pop("num_beams", 1) != 1:
            raise RequestError("There is no beam search. Pass --gen_kwargs num_beams=1.")
        most = settings["max_tokens"] = settings.pop("max_gen_toks")
        if most >= self.max_length:
            raise ContextOverflowError(
                f"max_gen_toks is {most}, which leaves no room for a prompt in a max_length of "
                f"{self.max_length}. Lower it with --gen_kwargs, or raise max_length."
            )
        ids = self._cut(self.tok_encode(context), self.max_length - most)

        until = [text for text in settings.pop("until") if text]
        # With thinking, they count only once that is over, except those that are special tokens.
        settings["stop"] = until if self._think_end is None else []
        specials = self._tokenizer.backend.specials
        settings.setdefault("stop_token_ids", [i for i, text in specials.items() if text in until])
        # The harness seeds `random`, so a run repeats, while the samples within it differ.
        settings.setdefault("seed", random.getrandbits(64))
        return ids, None, settings

    def _cut(self, context: list[int], room: int) -> list[int]:
        if len(context) > room:
            _log.warning("A context of %d tokens keeps only its last %d.", len(context), room)
        return context[-room:] or [self.prefix_token_id]
