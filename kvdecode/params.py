"""What a request asks for."""

import functools
import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from kvdecode.errors import RequestError
from kvdecode.porting import check_names

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
LogitsProcessor: TypeAlias = Callable[[list[int], "NDArray[np.float32]"], object]

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
CHAT_KEYWORDS = (
    "tools",
    "template_args",
    "tool_choice",
    "parallel_tool_calls",
    "continue_final_message",
)


def _explains_names(cls: type[T]) -> type[T]:
    """An unknown keyword gets advice, and not Python's bare `TypeError`."""
    names, fill = inspect.signature(cls).parameters, cls.__init__

    @functools.wraps(fill)
    def checked(self: T, *positional: object, **given: object) -> None:
        check_names(given, names, "LLM(), when the model is loaded")
        fill(self, *positional, **given)

    cls.__init__ = checked  # type: ignore[assignment]
    return cls


@_explains_names
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. What is unset follows the model's defaults.

    Decoding is greedy unless the model's `generation_config.json` says `do_sample`, or one of
    `temperature`, `top_k`, `top_p` and `min_p` is set here. At most one of `json_schema`,
    `regex`, `choices` and `grammar` constrains the text.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    max_reasoning_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    bad_words: str | Sequence[str] | None = None
    no_repeat_ngram_size: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processor: LogitsProcessor | None = None
    overflow: Literal["stop", "shift"] = "stop"
    json_schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    cache_salt: str | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        # Collections are copied, so that what was checked is what is used.
        for name in ("bad_words", "stop", "stop_token_ids", "choices"):
            value = getattr(self, name)
            if isinstance(value, Iterable) and not isinstance(value, str | bytes):
                object.__setattr__(self, name, tuple(value))
        if isinstance(self.logit_bias, Mapping):
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", read_schema(self.json_schema, "json_schema"))

        for name, (meaning, holds) in _VALID.items():
            if (value := getattr(self, name)) is not None and not holds(value):
                raise RequestError(f"{name} must be {meaning}, not {value!r:.80}.")
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined. Give only one.")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})."
            )


def combine(params: SamplingParams | None, keywords: Mapping[str, Any]) -> SamplingParams:
    """The parameters of a call, whose keywords override its `SamplingParams`."""
    if params is not None and not isinstance(params, SamplingParams):
        raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}.")
    if params is None:
        return SamplingParams(**keywords)
    return replace(params, **keywords) if keywords else params


def parted(
    params: SamplingParams | None, settings: Mapping[str, Any]
) -> tuple[SamplingParams, dict[str, Any]]:
    """A call's parameters, and its keywords for the chat template."""
    chat = {name: value for name, value in settings.items() if name in CHAT_KEYWORDS}
    return combine(params, {k: v for k, v in settings.items() if k not in chat}), chat


def as_texts(texts: str | Sequence[str] | None) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts or ())


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_bias(bias: object) -> bool:
    return isinstance(bias, dict) and all(
        is_whole(token) and _is_real(value) and (abs(value) < 1e30 or value == -math.inf)
        for token, value in bias.items()
    )


def _is_texts(texts: object) -> bool:
    strings = texts if isinstance(texts, tuple) else (texts,)
    return all(isinstance(string, str) and string for string in strings)


def _is_choices(choices: object) -> bool:
    return isinstance(choices, tuple) and bool(choices) and all(isinstance(x, str) for x in choices)


_COUNT = "a whole number of 0 or more", lambda x: is_whole(x) and x >= 0
_FINITE = "a finite number", lambda x: _is_real(x) and abs(x) < 1e30
_FLAG = "True or False", lambda x: isinstance(x, bool)
_NAME = "a string that is not empty", lambda x: isinstance(x, str) and x != ""
_VALID: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "no_repeat_ngram_size"), _COUNT),
    "top_k": ("a whole number above 0, or 0 for no limit", _COUNT[1]),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "max_reasoning_tokens"), _COUNT),
    "temperature": ("a finite number of 0 or more", lambda x: _is_real(x) and 0 <= x < 1e30),
    "top_p": ("above 0 and at most 1", lambda x: _is_real(x) and 0 < x <= 1),
    "min_p": ("from 0 to 1", lambda x: _is_real(x) and 0 <= x <= 1),
    "repetition_penalty": ("a finite number above 0", lambda x: _is_real(x) and 1e-30 < x < 1e30),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _FINITE),
    "seed": ("a whole number", is_whole),
    "logit_bias": ("a mapping from token ids to numbers or -inf", _is_bias),
    **dict.fromkeys(("bad_words", "stop"), ("a string or a list of them, none empty", _is_texts)),
    "stop_token_ids": ("a list of token ids", lambda x: type(x) is tuple and all(map(is_whole, x))),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens"), _FLAG),
    "logits_processor": ("callable", callable),
    "overflow": ("'stop' or 'shift'", lambda x: x in ("stop", "shift")),
    **dict.fromkeys(("regex", "grammar"), ("a string", lambda x: isinstance(x, str))),
    "choices": ("a list of one or more strings", _is_choices),
    # An empty one is more likely a name that went missing than a wish to share.
    **dict.fromkeys(("cache_salt", "adapter"), _NAME),
}
"""What each field must be, unless it is None."""


def read_schema(schema: object, name: str) -> dict[str, Any]:
    """A copy in JSON's own types. Errors call it `name`."""

    def as_dict(value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it holds {value!r:.80}")
        return dict(value)

    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping | str):
        raise RequestError(
            f"{name} must be a dict, its JSON text or a pydantic model's class, not {schema!r:.80}."
        )
    try:
        given = json.loads(schema) if isinstance(schema, str) else schema
        copy = json.loads(json.dumps(given, allow_nan=False, default=as_dict))
    except RecursionError:
        raise RequestError(f"{name} nests too deeply. Flatten it with $defs.") from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(copy, dict):
        raise RequestError(f"{name} must be a JSON object, not {schema!r:.80}.")
    return copy
