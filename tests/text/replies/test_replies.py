"""Replies in each family's formats, from a tiny model that is told what to say."""

import json
import re
import shutil
from collections import deque
from contextlib import nullcontext
from functools import cache

import jsonschema
import pytest
import tokenizers
from checkpoints import tiny_llama
from reply_families import FAMILIES
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from kvdecode import LLM, RequestError, SamplingParams
from kvdecode.cli import _app, print_reply
from kvdecode.engine import calls
from kvdecode.text.replies.parser import CallDelta, Thought
from kvdecode.text.replies.response_template import ResponseTemplate

SHORT = {"type": "string", "maxLength": 5}
PLACE = {"type": "object", "properties": {"at": SHORT, "next": {"$ref": "#/$defs/maybe"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Hull", "12"]},
        "note": SHORT,
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "exact": {"type": "boolean"},
        "on": {"type": "string", "format": "date"},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    },
    "required": ["port", "days"],
    "$defs": {
        "place": PLACE | {"additionalProperties": False},
        "maybe": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"port": "12", "note": 'é "}\n', "days": 3, "exact": True}
ARGUMENTS |= {"places": [{"at": "a, b", "next": None}]}
ASK = [{"role": "user", "content": "Is <think> a tag?"}]
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def llm_of(tmp_path_factory):
    weights = tmp_path_factory.mktemp("weights")
    tiny_llama(weights, vocab_size=272, eos_token_id=2, max_position_embeddings=4096)

    @cache
    def make(name, template=None, response_template="null", speculate=None):
        folder = shutil.copytree(weights, tmp_path_factory.mktemp(name) / "model")
        tokens = [
            "<|turn|>",
            "<s>",
            "</s>",
            *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        ]
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({text: i for i, text in enumerate(tokens)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(tokens[:3] + FAMILIES[name].specials)
        backend.save(str(folder / "tokenizer.json"))
        settings = {"chat_template": template or FAMILIES[name].template}
        settings["response_template"] = json.loads(response_template)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return LLM(folder, threads=1, device="cpu", speculate=speculate)

    return make


def saying(llm, text, **settings):
    """Parameters under which the model writes `text`, as far as a grammar lets it."""
    script, lengths = llm.tokenize(text), []

    def dictate(ids, logits):
        lengths.append(len(ids))
        logits[script[len(ids) - lengths[0] :][:1] or [2]] += 99

    return SamplingParams(logits_processor=dictate, max_tokens=600, **settings)


def written(llm, message):
    """The message as the template writes it."""
    tokenizer = llm.engine.prompts.tokenizer
    ids = tokenizer.encode_chat([*ASK, message], add_generation_prompt=False)
    text = tokenizer.decode(ids, skip_special=False)
    return text.partition("assistant:")[2].removesuffix("</s>")


def calling(*pairs, **fields):
    made = [
        {"id": f"call_{i}", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(pairs)
    ]
    return {"role": "assistant", "tool_calls": made} | fields


def called(done):
    return [(call.name, call.arguments) for call in done.tool_calls]


@every_family
@pytest.mark.parametrize("choice", [None, "auto"])
def test_a_call_goes_round(llm_of, name, choice):
    llm, wanted = llm_of(name), [("tide", ARGUMENTS), ("now", {})][: 1 + FAMILIES[name].several]
    mused = """Say <tool_call>{"name": "now"}? No.""" if name != "qwen_xml" else "Say now? No."
    text = written(llm, calling(*wanted, reasoning=mused))
    params = saying(llm, text, stop=["No.!"])
    *deltas, last = llm.stream(ASK, params, tools=TOOLS, tool_choice=choice)
    done, deltas = last.completion, [*deltas, last]
    assert (done.content, done.reasoning, called(done)) == ("", mused, wanted)
    assert "".join(delta.reasoning for delta in deltas) == mused
    pieces = [call for delta in deltas for call in delta.tool_calls]
    assert [call.id for call in pieces if call.id] == [call.id for call in done.tool_calls]
    assert json.loads("".join(call.arguments for call in pieces if not call.index)) == ARGUMENTS
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in done.tool_calls)

    results = [{"role": "tool", "tool_call_id": c.id, "content": "4 m"} for c in done.tool_calls]
    answer = written(llm, {"role": "assistant", "content": "High.", "reasoning": "So."})
    messages = [*ASK, done.message, *results]
    again = llm.generate(messages, saying(llm, answer), tools=TOOLS, tool_choice=choice)
    assert again.message == {"role": "assistant", "content": "High.", "reasoning_content": "So."}


@every_family
def test_a_required_call_follows_the_reasoning_and_fits_its_schema(llm_of, name):
    llm = llm_of(name)
    opening = FAMILIES[name].reasoning.split("{}")[0]
    each = [
        SamplingParams(
            seed=i, temperature=9, max_tokens=900, max_reasoning_tokens=3, json_schema={}
        )
        for i in range(8)
    ]
    settings = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    for done in llm.generate_batch([ASK] * 8, each, template_args={}, **settings):
        ((_, arguments),) = called(done)
        jsonschema.validate(arguments, PARAMETERS)
        assert (done.content, done.finish_reason) == ("", "stop")
    done = llm.generate(ASK, saying(llm, opening + "Hm hm hm", max_reasoning_tokens=6), **settings)
    assert done.reasoning.startswith("Hm hm")
    assert done.reasoning_tokens <= 6
    assert len(done.tool_calls) == 1


@every_family
def test_strict_tools_leave_the_answer_free(llm_of, name):
    llm, strict = llm_of(name), [TOOLS[0]["function"] | {"strict": True}, TOOLS[1]]
    text = written(llm, {"role": "assistant", "content": "High.", "reasoning": "So."})
    done = llm.generate(ASK, saying(llm, text), tools=strict, tool_choice="auto")
    assert (done.reasoning, done.content) == ("So.", "High.")


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "mistral", "gemma", "harmony"])
def test_a_constraint_holds_only_the_answer(llm_of, name):
    llm = llm_of(name)
    text = written(llm, {"role": "assistant", "content": "maybe", "reasoning": "Let me see."})
    done = llm.generate(ASK, saying(llm, text, choices=["yes", "no"]))
    assert (done.reasoning, done.finish_reason) == ("Let me see.", "stop")
    assert done.content in ("yes", "no")


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "lfm2"])
def test_a_cut_leaves_no_piece_of_a_call_in_the_content(llm_of, name):
    llm = llm_of(name)
    text = written(llm, calling(("now", {})))
    length = len(llm.tokenize(text))
    for most, choice in ((4, "required"), (length - 3, "required"), (length - 1, "auto")):
        params = saying(llm, text)
        done = llm.generate(ASK, params, max_tokens=most, tools=TOOLS, tool_choice=choice)
        assert (done.content, done.finish_reason) == ("", "length")
    assert called(done) == [("now", {})]


def test_without_a_budget_a_constrained_text_is_all_answer(llm_of):
    llm = llm_of("qwen_xml")
    params = saying(llm, "<think>Hm.</think>no", choices=["yes", "no"], max_reasoning_tokens=0)
    assert llm.generate(ASK, params).text in ("yes", "no")


def test_the_prompt_decides_where_a_reply_starts(llm_of):
    llm = llm_of("hermes")

    def parts(text, messages=ASK, **settings):
        done = llm.generate(messages, saying(llm, text), **settings)
        return done.reasoning, done.content

    assert parts("a</think>\n\nb", template_args={"opening": "<think>\n"}) == ("a", "b")
    assert parts("a", template_args={"opening": "<think>\n"}) == ("a", "")
    assert parts("b", template_args={"opening": "<think>\n\n</think>\n\n"}) == (None, "b")
    assert parts(" b <think>a</think>") == (None, " b <think>a</think>")
    assert parts("<think>a</think>b", "Plain") == (None, "<think>a</think>b")
    for begun, expected in (
        ("<think>So", (" a", "b")),
        ("<think>x</think>So", (None, " a</think>b")),
        ("The tag <think>", (None, " a</think>b")),
    ):
        messages = [*ASK, {"role": "assistant", "content": begun}]
        assert parts(" a</think>b", messages, continue_final_message=True) == expected


def test_a_budget_survives_speculation_and_repair(llm_of):
    template = FAMILIES["qwen_xml"].template + "<think>"
    llm, drafting = llm_of("qwen_xml", template), llm_of("qwen_xml", template, speculate="self")
    params = SamplingParams(max_tokens=60, max_reasoning_tokens=20, regex="(ab){9}", seed=1)
    done = llm.generate(ASK, params)
    assert done.content == "ab" * 9
    assert done.token_ids[20:22] == llm.tokenize("\n</think>")
    assert drafting.generate(ASK, params).token_ids == done.token_ids

    outbox = deque()
    task = calls.request(llm.engine.prompts, ASK, params, {}, outbox, streaming=True)
    deltas = []
    for delta in calls.deltas(llm._loop, [task], outbox):
        deltas.append(delta)
        if task.finish_reason is None:
            task.repair()
    assert task.completion.message == done.message
    assert "".join(delta.content for delta in deltas) == done.content
    assert "".join(delta.reasoning for delta in deltas) == done.reasoning


def test_a_context_keeps_a_reply_in_its_parts(llm_of):
    llm = llm_of("mistral")
    text = written(llm, calling(("tide", ARGUMENTS), reasoning="Hm."))
    with llm.context() as context:
        context.append(ASK, tools=TOOLS)
        done = context.generate(saying(llm, text))
        assert (done.reasoning, called(done)) == ("Hm.", [("tide", ARGUMENTS)])
        result = {"role": "tool", "tool_call_id": done.tool_calls[0].id, "content": "4 m"}
        context.append([result])
        tokenizer = llm.engine.prompts.tokenizer
        assert context.token_ids == tokenizer.encode_chat([*ASK, done.message, result], tools=TOOLS)


def test_generate_prints_only_what_a_constraint_holds(llm_of, capfd, monkeypatch):
    llm = llm_of("hermes", "{{ messages[0].content }}<think>")
    monkeypatch.setattr("kvdecode.cli.options.ModelOptions.load", lambda *_: nullcontext(llm))
    options = ["--chat", "--regex=yes", "--max-reasoning-tokens=3"]
    _app(["generate", "model", "hi", *options], standalone_mode=False)
    assert capfd.readouterr().out == "yes\n"


def test_chat_shows_the_reasoning_apart(llm_of, capfd):
    llm = llm_of("hermes")
    print_reply.show(llm.stream(ASK, saying(llm, "<think>Hm.</think>High.")), apart=True)
    shown = capfd.readouterr()
    assert (shown.out, shown.err[:5]) == ("High.\n", "Hm.\n\n")


@pytest.mark.parametrize("name", ["llama", "harmony", "mistral_list"])
def test_another_models_calls_are_fitted_to_the_template(llm_of, name):
    tokenizer = llm_of(name).engine.prompts.tokenizer
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": "4 m"} for i in range(2)]
    messages = [*ASK, calling(("tide", '{"days": 3}'), ("now", "")), *results]
    text = tokenizer.decode(tokenizer.encode_chat(messages))
    assert [text.count(part) for part in ('{"days": 3}', "now", "4 m")] == [1, 1, 2]


def test_tools_that_are_never_shown_are_an_error(llm_of):
    llm = llm_of("hermes", "{% if tools %}Use <tool_call>.{% endif %}{{ messages[0].content }}")
    with pytest.raises(RequestError, match="does not show it the tools"):
        llm.generate([{"role": "user", "content": "tide now"}], tools=TOOLS)


def test_dropped_calls_are_spelt_with_real_tokens(llm_of):
    llm = llm_of("lfm2", "List of tools: [{{ tools }}]{{ messages[1].content }}")
    tokenizer, tag = llm.engine.prompts.tokenizer, "<|tool_call_start|>"
    ids = tokenizer.encode_chat([*ASK, calling(("tide", {"note": tag, "exact": True}))])
    assert tokenizer.decode(ids).endswith(f'[tide(note="{tag}", exact=True)]')
    assert ids.count(llm.tokenize(tag)[0]) == 1


@pytest.mark.parametrize(
    ("name", "kind"), [("hermes", "qwen3"), ("qwen_xml", "qwen3_5"), ("gemma", "gemma4")]
)
@pytest.mark.parametrize("size", [1, 7, 999])
def test_a_response_template_is_read_as_transformers_reads_it(llm_of, name, kind, size):
    spec = next(spec for kinds, spec in _RESPONSE_TEMPLATE_FALLBACKS.items() if kind in kinds)
    message = calling(("tide", ARGUMENTS), ("now", {}), reasoning="Let me see.", content="So.")
    text = written(llm_of(name), message)
    parser = ResponseTemplate(spec).new_parser(
        {t["function"]["name"]: t["function"] for t in TOOLS}
    )
    events = [e for i in range(0, len(text), size) for e in parser.feed(text[i : i + size])]
    events += parser.finish()
    theirs = parse_response(text, spec, prefix="", tools=TOOLS)
    assert "".join(e for e in events if isinstance(e, str)) == theirs["content"]
    assert "".join(e.text for e in events if isinstance(e, Thought)) == theirs["reasoning_content"]
    ours = [json.loads(e.arguments) for e in events if isinstance(e, CallDelta) and not e.name]
    assert ours == [call["function"]["arguments"] for call in theirs["tool_calls"]]


def test_a_checkpoints_own_response_template_is_followed(llm_of):
    call = {"open": "<do>", "close": "</do>", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": call, "content": {}}
    spec = json.dumps({"start_anchor": "assistant:", "fields": fields})
    llm = llm_of("hermes", "{{ tools }}{{ messages[0].content }}assistant:<hm>", spec)
    text = 'Hm.</hm><do>{"name": "now", "arguments": {}}</do>'
    for choice in ("auto", "required"):
        done = llm.generate(ASK, saying(llm, text), tools=TOOLS, tool_choice=choice)
        assert (done.reasoning, done.content, called(done)) == ("Hm.", "", [("now", {})])
