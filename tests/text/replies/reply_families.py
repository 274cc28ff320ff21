"""Each family's marks and a short chat template that writes replies as its published one does."""

from typing import NamedTuple


class Family(NamedTuple):
    specials: list[str]
    calls: str
    """Jinja for the calls of the message `m`."""
    reasoning: str = "<think>\n{}\n</think>\n\n"
    before_answer: str = ""
    several: bool = True
    tools: str = "{{ tools | tojson }}"

    @property
    def template(self):
        before, after = self.reasoning.split("{}")
        return (
            _VALUE + self.tools + "{% for m in messages %}<|turn|>{{ m.role }}:"
            "{% if m.thinking %}{{ '" + before + "' + m.thinking + '" + after + "' }}{% endif %}"
            "{% if m.tool_calls %}" + self.calls + "{% elif m.role == 'assistant' %}"
            + self.before_answer + "{% endif %}{{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<|turn|>assistant:{{ opening }}{% endif %}"
        )  # fmt: skip


_VALUE = (
    "{% macro value(v, q) %}{% if v is string %}{{ q + v + q }}{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x, q) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x, q) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{{ '" + between + "' if not loop.last }}{% endfor %}"
    )  # fmt: skip


_OBJECTS = "[" + _each("{{ f | tojson }}", ", ") + "]"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
FAMILIES = {
    "hermes": Family([], _each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")),
    "smollm2": Family([], "<tool_call>" + _OBJECTS + "</tool_call>"),
    "qwen_xml": Family(
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        _each(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
            "\n",
        ),
    ),
    "llama": Family(
        ["<|python_tag|>"],
        "{# <|start_header_id|> #}{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}"
        + _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        several=False,
    ),
    "mistral_list": Family(
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS][" + _each(_NINE + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ") + "]",
    ),
    "mistral": Family(
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        _each("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        "[THINK]{}[/THINK]",
    ),
    "phi": Family(
        ["<|tool_call|>", "<|/tool_call|>"],
        "<|tool_call|>" + _OBJECTS + "<|/tool_call|>",
        tools="{% if 'tools' in messages[0] %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}",
    ),
    "granite": Family(
        ["<|tool_call|>"], "<|tool_call|>" + _OBJECTS, "<think>{}</think>", "<response>"
    ),
    "lfm2": Family(
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "<|tool_call_start|>["
        + _each(
            "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}="
            "{{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}{% endfor %})",
            ", ",
        )
        + "]<|tool_call_end|>",
    ),
    "gemma": Family(
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
        _each("""<|tool_call>call:{{ f.name }}{{ value(f.arguments, '<|"|>') }}<tool_call|>"""),
        "<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Family(
        ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"],
        _each(
            " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            "{{ f.arguments | tojson }}<|call|>"
        ),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        several=False,
    ),
}
