"""What `tool_choice` asks of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvdecode.errors import RequestError
from kvdecode.text import Tokenizer
from kvdecode.text.tool_calls import CallParser, HermesParser, choose_parser


@dataclass(frozen=True)
class Calling:
    format: type[CallParser]
    functions: dict[str, Mapping[str, Any]]
    """Those that may be called, by name."""
    required: bool
    several: bool
    tags: dict[str, int]
    """The format's markers that are special tokens. They must show in the text."""

    @property
    def strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    def new_parser(self) -> CallParser:
        return self.format(self.functions, enforced=self.required)

    @classmethod
    def read(
        cls, tokenizer: Tokenizer, tools: object, choice: object, parallel: object
    ) -> "Calling":
        """From the arguments `tools`, `tool_choice` and `parallel_tool_calls`."""
        if parallel is not None and not isinstance(parallel, bool):
            raise RequestError(f"parallel_tool_calls must be True or False, not {parallel!r:.80}.")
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
        format = choose_parser(tokenizer.templates)
        if format is None and choice == "auto":
            raise RequestError(
                "This model writes tool calls in a format of its own, neither Hermes/Qwen's nor "
                'Llama 3\'s, so they cannot be read. Set tool_choice to "required" or to a '
                'function, which is enforced on any model, or to "none".'
            )
        format = format or HermesParser
        tags = {text: i for i, text in tokenizer.backend.specials.items() if text in format.markers}
        return cls(format, functions, choice != "auto", not named and parallel is not False, tags)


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
