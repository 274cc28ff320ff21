"""What becomes of a field that the server does not know.

It is ignored, unless another server would change its answer for it, or it looks like a slip for
one of ours. Then it is refused by name.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

T = TypeVar("T")
List: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Object: TypeAlias = dict[str, Any]
Table: TypeAlias = dict[str, tuple[object, ...]]
"""Fields that would change the answer, each with the values that ask for nothing."""

UNSUPPORTED = "unsupported_parameter"
_MAX_FIELDS = 100
_SHORTEST_SLIP = 5

# What the APIs of OpenAI, Anthropic, vLLM, llama.cpp, Ollama and transformers call one thing.
_SYNONYMS = [
    "max_tokens max_output_tokens max_completion_tokens max_new_tokens max_length n_predict "
    "num_predict max_tokens_to_sample",
    "min_tokens min_new_tokens",
    "stop stop_sequences stop_strings",
    "repetition_penalty repeat_penalty",
    "seed random_seed",
    "temperature do_sample",
    "response_format output_config text output_format format",
    "json_schema guided_json structured_outputs structural_tag",
    "parameters input_schema",
    "regex guided_regex",
    "choices guided_choice",
    "grammar guided_grammar ebnf",
    "messages input prompt system instructions system_prompt",
    "tools functions",
    "tool_choice function_call",
    "model adapter lora lora_path",
    "reasoning_effort think enable_thinking",
    "max_reasoning_tokens thinking_token_budget thinking_budget_tokens thinking_budget "
    "reasoning_budget reasoning_budget_tokens",
]
_CHANGING = (
    "allowed_token_ids audio chat_template compaction container conversation documents grammar_lazy"
    " grammar_triggers logits_processor logits_processors mcp_servers moderation"
    " prompt_embeds prompt_logprobs samplers thread truncate_prompt_tokens web_search_options"
    " context_management reasoning thinking"
)
GENERATING: Table = {
    **dict.fromkeys(" ".join([*_SYNONYMS, _CHANGING]).split(), ()),
    **dict.fromkeys(("echo", "background", "use_beam_search", "mirostat", "top_a"), (0,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "continue_final_message"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "n_indent"), (0,)),
    **dict.fromkeys(("n", "n_cmpl", "best_of", "num_beams", "length_penalty"), (1,)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("include_reasoning", "parse_tool_calls", "separate_reasoning"), (True,)),
    **dict.fromkeys(("top_n_sigma", "n_predict", "num_predict", "reasoning_budget"), (-1,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("chat_template_kwargs", "template_args", "extra_body", "options"), ({},)),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "verbosity": ("medium",),
}
_CURES = {
    "previous_response_id": "The server keeps no responses: send the whole conversation as input",
    "conversation": "The server keeps no conversations: send the whole of it with each request",
    "extra_body": "Put its fields in the body itself",
    "schema": 'Set the type to "json_schema", and put it in json_schema.schema',
    "prefix": "Set continue_final_message in the body",
    "partial": "Set continue_final_message in the body",
    "system": "Send it as a system message",
    "instructions": "Send it as a system message",
}
# These are near a name of ours, and mean something else.
_NO_SLIPS = frozenset({"speed", "mode", "models"})


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    unsupported: ClassVar[Table] = {}
    checks_spelling: ClassVar[bool] = False
    """Not for the parts of a conversation: they are many, and clients write them, not people."""

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_fields(cls, given: object) -> object:
        if not isinstance(given, dict) or not (cls.unsupported or cls.checks_spelling):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"no object of the protocol has {len(given)} fields")
        known = _names(cls)
        for key, value in given.items():
            if key in known or value in (None, "", []):
                continue
            if key in cls.unsupported:
                if value not in cls.unsupported[key]:
                    cure = _cure(key, known)
                    raise _refusal(key, f"is not supported, and would change the answer. {cure}")
            elif cls.checks_spelling and (meant := _meant(key, cls)):
                raise _refusal(key, f"is not a field, but is much like one. Write {meant}")
        return given


def typed(default: str) -> Callable[[object], object]:
    """A validator for a union of which one member may leave its `type` out."""

    def fill(given: object) -> object:
        if isinstance(given, dict) and given.get("type") is None:
            return given | {"type": default}
        return given

    return fill


def _refusal(field: str, reason: str) -> PydanticCustomError:
    return PydanticCustomError(UNSUPPORTED, "{reason}", {"field": field, "reason": reason})


def _cure(key: str, known: Collection[str]) -> str:
    same = next((group for group in map(str.split, _SYNONYMS) if key in group), [])
    return _CURES.get(key) or next((f"Use {name}" for name in same if name in known), "Remove it")


@cache
def _names(shape: type[Shape]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items())


def _meant(key: str, shape: type[Shape]) -> str | None:
    """The field that `key` is, but for its case, its separators and one letter."""
    if key in _NO_SLIPS or len(key) > 32:
        return None
    return next(filter(None, map(_spellings(shape).get, _variants(key))), None)


@cache
def _spellings(shape: type[Shape]) -> dict[str, str]:
    return {variant: name for name in sorted(_names(shape)) for variant in _variants(name)}


def _variants(name: str) -> Iterable[str]:
    """Two names that share one differ by a letter that is added, missing, changed or moved."""
    yield (bare := name.lower().replace("_", "").replace("-", ""))
    if len(bare) >= _SHORTEST_SLIP:
        yield from (bare[:i] + bare[i + 1 :] for i in range(len(bare)))
