"""From a grammar's source to a guide at its start."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from kvdecode.after_fork import no_fork
from kvdecode.errors import RequestError
from kvdecode.futures import result_of
from kvdecode.text import Tokenizer
from kvdecode.text.grammar.guide import Guide
from kvdecode.text.grammar.lark import GrammarSource
from kvdecode.text.grammar.vocabulary import Vocabulary

# llguidance recurses through rules and references, at about 3 KB a level, and a stack overflow
# would end the process. Each level takes a colon or a bracket, so those are counted.
_MOST_MARKS = 20_000
_STACK_BYTES = 255 << 20  # Python on Windows refuses 256 MiB.


class Compiler:
    """Threads can share one. Compiling takes no lock, and releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        tokens = TokenizerWrapper(Vocabulary(tokenizer, vocab_size, eos_ids))
        with no_fork:  # llguidance holds a lock of its own here, without the GIL.
            vocabulary = LLTokenizer(tokens)
        self._compiled = lru_cache(32)(partial(_compile, vocabulary, vocab_size))

    def compile(self, source: GrammarSource, salt: str | None = None) -> Guide:
        """A guide that requests with this salt share: use a copy. Others cannot time its reuse."""
        return self._compiled(source, salt)


def _compile(
    vocabulary: LLTokenizer, vocab_size: int, source: GrammarSource, _salt: str | None
) -> Guide:
    name, text = source
    if name not in ("regex", "choices") and sum(map(text.count, ":([{")) > _MOST_MARKS:
        raise RequestError(
            f"{name} is too large: it has over {_MOST_MARKS} colons and opening brackets. "
            "Simplify it."
        )
    try:
        lark = f"start: /{regex_to_lark(text, 'd')}/" if name == "regex" else text  # \d is 0-9
        grammar = LLMatcher.grammar_from_lark(lark)
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate. Use whole characters.") from None

    def start() -> Guide:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        guide = Guide(matcher, vocab_size, ())
        # A warning is about something that it would leave out.
        if fault := guide.fault or "; ".join(matcher.get_grammar_warnings()):
            raise RequestError(f"{name} cannot be used: {_summary(fault, name == 'grammar')}.")
        return guide

    return _on_deep_stack(start)


def _summary(fault: str, located: bool) -> str:
    """One line, without the excerpt of the Lark. Only in the user's own does a place mean much."""
    fault = re.sub(r"(?m)^ +(\d+ \|.*|\^+)$", "", fault)
    place = r"line \1, column \2: " if located else ""
    return " ".join(re.sub(r"^(?:at )?(\d+)\((\d+)\): ", place, fault).split())[:500].rstrip(".")


def _on_deep_stack(work: Callable[[], Guide]) -> Guide:
    outcome: Future[Guide] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with no_fork:  # The size is the whole process's.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="kvdecode-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result_of(outcome)
