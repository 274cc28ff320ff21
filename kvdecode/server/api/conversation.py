"""The one request that all three chat protocols are translated to, and its way to the library."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from kvdecode.engine.generation import Generation
from kvdecode.server.api.fields import Object
from kvdecode.server.api.history import suited
from kvdecode.server.api.parsing import check_size
from kvdecode.server.api.sampling_params import params_of
from kvdecode.server.api.schemas import Conversing, Effort, Function, Sampled
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError

ToolChoice: TypeAlias = Literal["none", "auto", "required"] | Object
"""As the library takes it."""

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    body: Conversing
    """For the fields that every protocol takes."""
    messages: list[Object]
    """In the shape of /v1/chat/completions, with `reasoning_content`."""
    functions: list[Function]
    choice: ToolChoice = "auto"
    parallel: bool | None = None
    schema: Object | None = None
    """For the content."""
    effort: Effort | None = None
    continues: bool = False

    def __post_init__(self) -> None:
        if not self.messages:
            raise ApiError(400, "The conversation is empty. Send one or more messages.")

    def tasks(
        self, order: Order, sampled: Sampled, n: int = 1, *, held: int = 0, **more: Any
    ) -> list[Generation]:
        """`held` is the bytes that the answer keeps, and `more` are fields of `SamplingParams`."""
        settings, tools = self._settings(order), self._tools()
        if self.choice != "none" and (tools or self.choice != "auto"):
            settings |= {"tools": tools, "tool_choice": self.choice}
            settings["parallel_tool_calls"] = self.parallel
        if (budget := self._budget()) is not None:
            more["max_reasoning_tokens"] = budget
        params = params_of(order, sampled, n, None if self.must_call else self.schema, **more)
        messages = suited(self.messages, order.llm)
        return order.tasks([messages], params, settings, n, bool(sampled.stream), held)

    def tokens(self, order: Order) -> list[int]:
        """The prompt, even one beyond the context. A template takes it whole, hence the limit."""
        most = max(2**20, 16 * order.llm.engine.prompts.max_length)
        if (size := len(self.body.model_dump_json(exclude_none=True).encode())) > most:
            raise ApiError(
                413,
                f"The conversation takes {size} bytes, and the limit for tokenizing one is {most}. "
                "Send fewer messages, or their text as the prompt of /tokenize.",
                param="messages",
                code="request_too_large",
            )
        tools = None if self.choice == "none" else self._tools()
        messages = suited(self.messages, order.llm)
        return order.llm.tokenize(messages, tools=tools, **self._settings(order))

    @property
    def must_call(self) -> bool:
        """Then there is no content, and agents' format for their last answer does not apply."""
        return self.choice not in ("none", "auto")

    def _tools(self) -> list[Object] | None:
        tools = [
            {"type": "function", "function": function.model_dump(exclude_none=True)}
            for function in self.functions
        ]
        check_size("tools", tools)
        return tools or None

    def _settings(self, order: Order) -> dict[str, Any]:
        continues = self.continues or bool(self.body.continue_final_message)
        if self.body.add_generation_prompt is continues:
            raise ApiError(
                400,
                "add_generation_prompt can be false only with continue_final_message, and true "
                "only without it. Remove it.",
                param="add_generation_prompt",
                code="unsupported_parameter",
            )
        arguments = self._switches(order)
        for param in ("chat_template_kwargs", "template_args"):
            arguments |= _checked(param, getattr(self.body, param) or {})
        return {"template_args": arguments or None, "continue_final_message": continues}

    def _effort(self) -> Effort | None:
        reasoning = self.body.reasoning
        return (
            self.effort or self.body.reasoning_effort or (reasoning.effort if reasoning else None)
        )

    def _thinks(self) -> bool | None:
        """None leaves it to the model."""
        thinking, reasoning, effort = self.body.thinking, self.body.reasoning, self._effort()
        if thinking is not None:
            return thinking.type != "disabled"
        if reasoning is not None and reasoning.enabled is not None:
            return reasoning.enabled
        return None if effort is None else effort != "none"

    def _budget(self) -> int | None:
        """Of 0 when reasoning is off, since some templates have no switch for it."""
        body = self.body
        budgets = [
            0 if self._thinks() is False else None,
            body.max_reasoning_tokens,
            body.thinking.budget_tokens if body.thinking else None,
            body.reasoning.max_tokens if body.reasoning else None,
        ]
        return min((budget for budget in budgets if budget is not None), default=None)

    def _switches(self, order: Order) -> Object:
        """Whether and how hard to reason, under each name that templates have for it."""
        if (thinks := self._thinks()) is None:
            return {}
        switches: Object = {"enable_thinking": thinks, "thinking": thinks}
        if effort := self._effort() if thinks else "none":
            source = "".join(order.llm.engine.prompts.tokenizer.templates.values())
            is_known = f'"{effort}"' in source or f"'{effort}'" in source
            switches["reasoning_effort"] = (
                effort if is_known else _NEAREST_EFFORT.get(effort, effort)
            )
        return switches


def named(function: str) -> ToolChoice:
    return {"type": "function", "function": {"name": function}}


def only(functions: list[Function], allowed: list[str]) -> list[Function]:
    """For a `tool_choice` that allows some of the tools."""
    if missing := set(allowed) - {function.name for function in functions}:
        message = f"tool_choice allows {min(missing)!r}, which is not among the tools."
        raise ApiError(400, message, param="tool_choice")
    return [function for function in functions if function.name in allowed]


def _checked(param: str, arguments: Object) -> Object:
    """A template writes `eos_token` and its like once a message, which would multiply a body."""
    for name in arguments:
        if name.endswith("_token"):
            message = f"{param} cannot set {name!r:.80}: special tokens are the model's."
            raise ApiError(400, f"{message} Remove it.", param=param)
    return arguments
