"""How each byte-level vocabulary cuts text into words. A GGUF file has only the rule's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would give."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*){ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo trillion granite-docling mellum": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, f"(?:{_ENDINGS})?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT)),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
