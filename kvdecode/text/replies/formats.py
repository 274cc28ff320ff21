"""How each family writes its reasoning and its calls. Parsers and grammars follow from these."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    sign: str
    """What a chat template, or else an added token, must hold for a model to have this format."""
    marks: tuple[str, ...] = ()
    """Any others that a tokenizer may call special."""
    before_close: str = ""
    around_answer: tuple[str, str] | None = None
    channels: bool = False
    """Whether a reply is Harmony's messages, each of which has a header that says what it is."""
    resume: str = ""
    """What must follow `close`."""
    before_answer: str = ""
    """What must precede the content."""
    prompted: bool = False
    """Whether the marks are ordinary words, which count only if the prompt asks for them."""


THINK = ReasoningFormat("<think>", "</think>", "think>", before_close="\n")
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|channel|>",
    marks=("<|start|>", "<|constrain|>", "<|call|>", "<|return|>"),
    channels=True,
    resume="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
)
REASONING_FORMATS = (
    CHANNELS,
    ReasoningFormat("<|channel>thought", "<channel|>", "<|channel>", before_close="\n"),
    ReasoningFormat("[THINK]", "[/THINK]", "[THINK]"),
    ReasoningFormat(
        "<think>", "</think>", "<response>", around_answer=("<response>", "</response>")
    ),
    ReasoningFormat(
        "Here is my thought process:",
        "Here is my response:",
        "Here is my thought process",
        before_close="\n\n",
        prompted=True,
    ),
    THINK,
)


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `tag`, `opening`, one call or a list of them, and `closing`.

    A call is `before_name`, the name, `before_arguments`, the arguments and `after`.
    """

    signs: tuple[str, ...]
    """Patterns that its chat templates all hold."""
    tag: str
    marks: tuple[str, ...]
    """What a tokenizer may have as special tokens."""
    opening: str = ""
    closing: str = ""
    listed: bool = False
    between: str | None = None
    """What parts two groups, if a message can have several."""
    before_name: str = '{"name": '
    before_arguments: str = ', "arguments": '
    after: str = "}"
    notation: Literal["json", "xml", "python", "gemma"] = "json"
    bare: bool = False
    """Whether calls that start the answer may go without the tag."""
    before_id: str = ""
    """What may put an id between the name and the arguments."""
    stops: tuple[str, ...] = ()
    """The tokens with which the model waits for a result."""
    also: tuple["CallFormat", ...] = ()
    """What else such models are known to write."""

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object."""
        return self.before_name.startswith("{")

    @property
    def takes_several(self) -> bool:
        return self.listed or self.between is not None

    def head(self, name: str) -> str:
        return self.before_name + (_json(name) if self.is_object else name) + self.before_arguments

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any] | str]]) -> str:
        """The text of calls, each a name and its arguments. Those in a string stay as they are."""
        texts = [self.head(name) + self._arguments(given) + self.after for name, given in calls]
        groups = [f"[{', '.join(texts)}]"] if self.listed else texts
        between = "\n" if self.between is None else self.between
        return between.join(self.tag + self.opening + group + self.closing for group in groups)

    def _arguments(self, given: Mapping[str, Any] | str) -> str:
        if isinstance(given, str):
            return given
        if self.notation == "xml":
            texts = {k: v if isinstance(v, str) else _json(v) for k, v in given.items()}
            return "".join(f"{PARAMETER}{k}>\n{v}\n{PARAMETER_END}\n" for k, v in texts.items())
        if self.notation == "python":
            return ", ".join(
                f"{k}={v if isinstance(v, bool | None) else _json(v)}" for k, v in given.items()
            )
        return _gemma(given) if self.notation == "gemma" else _json(given)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)


HERMES = CallFormat(
    ("<tool_call>",),
    "<tool_call>",
    ("<tool_call>", "</tool_call>"),
    opening="\n",
    closing="\n</tool_call>",
    between="\n",
)
SMOLLM2 = replace(
    HERMES, signs=(r"<tool_call>\[",), opening="", closing="</tool_call>", listed=True
)
QWEN_XML = replace(
    HERMES,
    signs=("<tool_call>", "<function="),
    before_name="<function=",
    before_arguments=">\n",
    after="</function>",
    notation="xml",
    also=(HERMES,),
)
LLAMA = CallFormat(
    (r"<\|start_header_id\|>", r'"parameters\\?":'),
    "<|python_tag|>",
    ("<|python_tag|>",),
    before_arguments=', "parameters": ',
    bare=True,
    stops=("<|eom_id|>",),
)
MISTRAL_LIST = CallFormat((r"\[TOOL_CALLS\]",), "[TOOL_CALLS]", ("[TOOL_CALLS]",), listed=True)
MISTRAL = CallFormat(
    (r"\[TOOL_CALLS\]", r"\[ARGS\]"),
    "[TOOL_CALLS]",
    ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    between="",
    before_name="",
    before_arguments="[ARGS]",
    after="",
    before_id="[CALL_ID]",
    also=(MISTRAL_LIST,),
)
PHI = CallFormat(
    (r"<\|/tool(_call)?\|>",),
    "<|tool_call|>",
    ("<|tool_call|>", "<|/tool_call|>"),
    closing="<|/tool_call|>",
    listed=True,
    bare=True,
    also=(CallFormat((), "functools", (), listed=True),),
)
GRANITE = CallFormat(
    (r"<\|tool_call\|>",),
    "<|tool_call|>",
    ("<|tool_call|>",),
    listed=True,
    bare=True,
    also=(HERMES,),
)
LFM2 = CallFormat(
    (r"<\|tool_(call|list)_start\|>|List of tools: \[",),
    "<|tool_call_start|>",
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    closing="<|tool_call_end|>",
    listed=True,
    before_name="",
    before_arguments="(",
    after=")",
    notation="python",
    also=(CallFormat((), "<|tool_call_start|>", (), closing="<|tool_call_end|>", listed=True),),
)
GEMMA = CallFormat(
    (r"<\|tool_call>",),
    "<|tool_call>",
    ("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    closing="<tool_call|>",
    between="",
    before_name="call:",
    before_arguments="",
    after="",
    notation="gemma",
    stops=("<|tool_response>",),
)
HARMONY = CallFormat(
    (r"<\|channel\|>",),
    "<|channel|>commentary to=functions.",
    ("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>"),
    before_name="",
    before_arguments=" <|constrain|>json<|message|>",
    after="",
    stops=("<|call|>", "<|return|>"),
)

TOLD_BY_TOKENS = (GEMMA, LFM2, PHI, GRANITE, MISTRAL, MISTRAL_LIST)
"""Those whose marks no other format shares."""
_CALL_FORMATS = (HARMONY, QWEN_XML, *TOLD_BY_TOKENS, SMOLLM2, HERMES, LLAMA)


def call_format_of(template: str) -> CallFormat | None:
    if re.search("<arg_key>|<invoke ", template):  # Notations of their own, in Hermes's tags.
        return None
    found = (f for f in _CALL_FORMATS if all(re.search(sign, template) for sign in f.signs))
    return next(found, None)
