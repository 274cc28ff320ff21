"""What `tool_choice` asks of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text import Tokenizer
from kvdecode.text.replies.formats import HERMES, CallFormat
from kvdecode.text.replies.notations import NAME


@dataclass(frozen=True)
class Calling:
    format: CallFormat
    functions: dict[str, Mapping[str, Any]]
    """Those that may be called, by name."""
    required: bool = False
    several: bool = True
    chosen: bool = False
    """Whether `tool_choice` was given. Without it, calls are read but no grammar holds them."""
    tags: dict[str, int] = field(default_factory=dict)
    """The format's marks that are special tokens, and that show in the text."""
    before_answer: str = ""

    @property
    def strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    @classmethod
    def read(
        cls, tokenizer: Tokenizer, tools: object, choice: object = None, parallel: object = None
    ) -> "Calling | None":
        """From `tools`, `tool_choice` and `parallel_tool_calls`. None if nothing may be called."""
        if parallel is not None and not isinstance(parallel, bool):
            raise RequestError(f"parallel_tool_calls must be True or False, not {parallel!r:.80}.")
        dialect = tokenizer.dialect
        format = dialect.calls or HERMES
        if choice is None:
            offered = map(_function, tools if isinstance(tools, Sequence) else ())
            functions = {function["name"]: function for function in offered if function}
            return cls(format, functions, several=parallel is not False) if functions else None
        if choice == "none":
            return None
        functions = _functions(tools)
        if named := choice not in ("auto", "required"):
            if (name := _function(choice).get("name")) is None:
                raise RequestError(
                    'tool_choice must be "none", "auto", "required" or {"type": "function", '
                    f'"function": {{"name": ...}}}}, not {choice!r:.80}.'
                )
            if name not in functions:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools.")
            functions = {name: functions[name]}
        if not format.is_object and (odd := [n for n in functions if not all(map(NAME.match, n))]):
            raise RequestError(
                f"This model's call format cannot spell the tool name {odd[0]!r:.80}. Use letters, "
                "digits, _ and -."
            )
        calling = cls(
            format,
            functions,
            required=choice != "auto",
            several=not named and parallel is not False,
            chosen=True,
            tags={text: i for i, text in tokenizer.specials_in(format.marks).items()},
            before_answer=dialect.reasoning.before_answer,
        )
        if dialect.calls is None and choice == "auto":
            is_read = dialect.template is not None and dialect.template.has_calls
            if calling.strict or not is_read:
                problem = "held to strict schemas" if is_read else "read"
                raise RequestError(
                    f"This model writes tool calls in a format of its own, so they cannot be "
                    f'{problem}. Set tool_choice to "required" or to a function, which is '
                    'enforced on any model, or to "none".'
                )
        return calling


def _functions(tools: object) -> dict[str, Mapping[str, Any]]:
    if not (isinstance(tools, Sequence) and tools):
        raise RequestError("tool_choice needs tools: a list of one or more functions.")
    functions = {}
    for index, tool in enumerate(tools):
        function = _function(tool)
        if (name := function.get("name")) is None:
            raise RequestError(
                f'Tool {index} must be {{"type": "function", "function": {{"name": ...}}}}.'
            )
        if name in functions:
            raise RequestError(f"Two tools are called {name!r:.80}. Rename one.")
        functions[name] = function
    return functions


def _function(entry: object) -> Mapping[str, Any]:
    """The function of a tool or of a choice, bare or wrapped. Empty if it has no name."""
    if not isinstance(entry, Mapping) or entry.get("type", "function") != "function":
        return {}
    function = entry.get("function", entry)
    name = function.get("name") if isinstance(function, Mapping) else None
    return function if isinstance(name, str) and name else {}
