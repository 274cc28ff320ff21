"""The tokens that a request may not draw, by its own wish or by the model's."""

import math
from collections.abc import Iterable
from functools import lru_cache, partial

from kvdecode.errors import RequestError
from kvdecode.params import SamplingParams, as_texts
from kvdecode.runtime.sampler import BanAt, NoRepeat, PhraseBias, Rule
from kvdecode.text import GenerationConfig, Tokenizer


class Bans:
    """A model's rules, made once. Threads can share them."""

    def __init__(self, config: GenerationConfig, tokenizer: Tokenizer | None) -> None:
        self._config = config
        self._suppressed = _banning((token,) for token in config.suppress_tokens)
        # transformers never lets a bad word take away a model's way to stop.
        self._bad_words = _banning(
            ids for ids in config.bad_words_ids if ids[1:] or ids[0] not in config.eos_ids
        )
        self._biases = [PhraseBias(config.sequence_bias)] if config.sequence_bias else []
        self._banning_words = lru_cache(8)(partial(_banning_words, tokenizer))

    def asked(self, params: SamplingParams) -> list[Rule]:
        """The request's own rules. Those with another salt cannot time the reuse of its words."""
        rules = _no_repeat(params.no_repeat_ngram_size or 0)
        if words := as_texts(params.bad_words):
            rules += self._banning_words(words, params.cache_salt)
        return rules

    def inherited(self, params: SamplingParams, prompt_length: int) -> list[Rule]:
        """The model's rules, except where the request has its own of the same kind."""
        config, rules = self._config, self._suppressed.copy()
        if params.logit_bias is None:
            rules += self._biases
        if params.bad_words is None:
            rules += self._bad_words
        if params.no_repeat_ngram_size is None:
            rules += _no_repeat(config.no_repeat_ngram_size)
        if config.begin_suppress_tokens:
            is_forced = prompt_length == 1 and bool(config.forced_bos_token_id)
            rules.append(BanAt(prompt_length + is_forced, config.begin_suppress_tokens))
        return rules


def _banning(phrases: Iterable[tuple[int, ...]]) -> list[Rule]:
    biases = [(ids, -math.inf) for ids in phrases]
    return [PhraseBias(biases)] if biases else []


def _no_repeat(size: int) -> list[Rule]:
    return [NoRepeat(int(min(size, 2**62)))] if size else []


def _banning_words(tokenizer: Tokenizer | None, words: Iterable[str], _salt: object) -> list[Rule]:
    """Each word is banned as it is spelt after a space and without one."""
    if tokenizer is None:
        raise RequestError("bad_words needs a tokenizer. Pass tokenizer=, or use logit_bias.")
    phrases: set[tuple[int, ...]] = set()
    newline = tokenizer.encode("\n", False)
    for given in words:
        word = given.lstrip(" ") or given
        if word.encode(errors="replace").decode() != word:
            raise RequestError(f"The bad word {word!a:.80} holds a lone surrogate. Remove that.")
        spellings = [tokenizer.encode(word, False), tokenizer.encode(f" {word}", False)]
        # SentencePiece puts a space before a text, so only after other text is the word bare.
        if (line := tokenizer.encode(f"\n{word}", False))[: len(newline)] == newline:
            spellings.append(line[len(newline) :])
        phrases.update(map(tuple, filter(None, spellings)))
    return _banning(phrases)
