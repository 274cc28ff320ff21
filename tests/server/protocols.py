"""One conversation in each protocol. Replies go back as the official clients dump them."""

import json
from contextlib import suppress
from typing import ClassVar, NamedTuple

from servers import user

TIDE = {
    "name": "tide",
    "parameters": {
        "type": "object",
        "properties": {"port": {"enum": ["Hull", "Brest"]}},
        "required": ["port"],
        "additionalProperties": False,
    },
}
CALL = ("tide", {"port": "Hull"})
WRITTEN = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'
THOUGHT = "<think>Hm.</think>"


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    ending: str


def parsed(arguments):
    with suppress(ValueError):
        return json.loads(arguments)


class Talk:
    REQUIRED: ClassVar = {"tool_choice": "required"}
    CONTINUE: ClassVar = {"extra_body": {"continue_final_message": True}}

    def __init__(self, server, stream, functions=()):
        self.server, self.stream, self.functions = server, stream, functions
        self.history = user("hi")

    @staticmethod
    def budget(tokens):
        return {"extra_body": {"max_reasoning_tokens": tokens}}

    def send(self, resource, final, **options):
        if not self.stream:
            return resource.create(model="tiny", **options)
        with resource.stream(model="tiny", **options) as events:
            return getattr(events, final)()


class Chat(Talk):
    NO_THOUGHT: ClassVar = {"reasoning_effort": "none"}

    @staticmethod
    def effort(level):
        return {"reasoning_effort": level}

    @staticmethod
    def format(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return {"response_format": wanted}

    def ask(self, most=400, **options):
        options |= {"messages": self.history, "max_tokens": most}
        options["tools"] = [{"type": "function", "function": each} for each in self.functions]
        options["stream_options"] = {"include_usage": True}
        with self.server.client() as client:
            answer = self.send(client.chat.completions, "get_final_completion", **options)
        message, reason = answer.choices[0].message, answer.choices[0].finish_reason
        self.history.append(dumped := message.model_dump(warnings=False))
        self.call_ids = [call.id for call in message.tool_calls or ()]
        self.prompt_tokens = answer.usage.prompt_tokens
        self.cached_tokens = answer.usage.prompt_tokens_details.cached_tokens
        assert dumped.get("reasoning") == dumped.get("reasoning_content")
        calls = [(c.function.name, parsed(c.function.arguments)) for c in message.tool_calls or ()]
        ending = reason.removeprefix("tool_")
        return Reply(dumped.get("reasoning", ""), message.content or "", calls, ending)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": i, "content": c} for i, c in results]


class Responses(Talk):
    NO_THOUGHT: ClassVar = {"reasoning": {"effort": "none"}}

    @staticmethod
    def effort(level):
        return {"reasoning": {"effort": level, "summary": "auto"}}

    @staticmethod
    def format(schema):
        return {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}

    def ask(self, most=400, **options):
        options |= {"input": self.history, "max_output_tokens": most}
        options["tools"] = [{"type": "function"} | each for each in self.functions]
        with self.server.client() as client:
            answer = self.send(client.responses, "get_final_response", **options)
        self.history += [item.model_dump(warnings=False) for item in answer.output]
        calls = [item for item in answer.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        self.prompt_tokens = answer.usage.input_tokens
        self.cached_tokens = answer.usage.input_tokens_details.cached_tokens
        return Reply(
            "".join(item.content[0].text for item in answer.output if item.type == "reasoning"),
            answer.output_text,
            [(call.name, parsed(call.arguments)) for call in calls],
            "length" if answer.status == "incomplete" else "calls" if calls else "stop",
        )

    def answer(self, results):
        kind = "function_call_output"
        self.history += [{"type": kind, "call_id": i, "output": c} for i, c in results]


class Messages(Talk):
    REQUIRED: ClassVar = {"tool_choice": {"type": "any"}}
    CONTINUE: ClassVar = {}
    NO_THOUGHT: ClassVar = {"thinking": {"type": "disabled"}}

    @staticmethod
    def effort(level):
        return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}

    @staticmethod
    def budget(tokens):
        return {"thinking": {"type": "enabled", "budget_tokens": tokens}}

    @staticmethod
    def format(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def ask(self, most=400, **options):
        options |= {"messages": self.history, "max_tokens": most}
        options["tools"] = [
            {"name": each["name"], "input_schema": each["parameters"]} for each in self.functions
        ]
        with self.server.anthropic() as client:
            answer = self.send(client.messages, "get_final_message", **options)
        self.history.append(answer.model_dump(warnings=False))
        calls = [block for block in answer.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        self.cached_tokens = answer.usage.cache_read_input_tokens
        self.prompt_tokens = answer.usage.input_tokens + self.cached_tokens
        return Reply(
            "".join(block.thinking for block in answer.content if block.type == "thinking"),
            "".join(block.text for block in answer.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "tool_use": "calls", "max_tokens": "length"}[answer.stop_reason],
        )

    def answer(self, results):
        kind = "tool_result"
        self.history += user([{"type": kind, "tool_use_id": i, "content": c} for i, c in results])


PROTOCOLS = [Chat, Responses, Messages]
