"""Structured output: which tokens keep a text within a schema, a pattern or a grammar.

llguidance does the matching. It is optional, and is imported by the first request that needs it.
"""

from typing import TYPE_CHECKING

from kvdecode.after_fork import no_fork
from kvdecode.errors import RequestError
from kvdecode.text import Tokenizer
from kvdecode.text.grammar.calling import Calling
from kvdecode.text.grammar.guide import Guide
from kvdecode.text.grammar.lark import GrammarSource, source_of
from kvdecode.text.grammar.reasoning import ReasoningGuide

if TYPE_CHECKING:
    from kvdecode.text.grammar.compiler import Compiler

__all__ = ["Calling", "GrammarSource", "Guide", "ReasoningGuide", "open_compiler", "source_of"]


def open_compiler(tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> "Compiler":
    try:
        with no_fork:
            from kvdecode.text.grammar.compiler import Compiler
    except ModuleNotFoundError as error:
        if error.name != "llguidance":
            raise
        raise RequestError(
            'Structured output needs llguidance. Install it: pip install "kvdecode[grammar]"'
        ) from None
    return Compiler(tokenizer, vocab_size, eos_ids)
