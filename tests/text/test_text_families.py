"""Each family's style of tokenizer and chat template, against transformers."""

import json
import random
import shutil
from functools import cache

import pytest
from checkpoints import tiny_llama
from family_tokenizers import STYLES, folder
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvdecode import LLM, ModelError, RequestError
from kvdecode.text import Tokenizer

FRAGMENTS = [
    *(
        "the",
        " cat",
        "THE",
        "'ll",
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\t",
        "12345",
        "e\u0301",
        "日本",
    ),
    *("😀", "𝄞", "▁", '"', "\\", " .", "<", "|>", "]", "<b>", "<think>", "</think>", "/no_think"),
    "<tool_response>",
]
every_family = pytest.mark.parametrize("name", STYLES)


@cache
def ours(name):
    return Tokenizer.load(folder(name))


@cache
def theirs(name):
    return PreTrainedTokenizerFast.from_pretrained(folder(name))


def random_text(rng, more=()):
    return "".join(rng.choices([*FRAGMENTS, *more], k=rng.randint(0, 8)))


def conversation(text):
    """Messages, tools and template arguments. Each text in them is a call of `text`."""
    call = {"name": text(), "arguments": {text(): [text(), 1.5, None]}}
    messages = [
        {"role": "system", "content": text()},
        {"role": "user", "content": text(), "name": text()},
        {"role": "assistant", "content": text()},
        {"role": "user", "content": text()},
        {
            "role": "assistant",
            "content": text(),
            "reasoning_content": text(),
            "tool_calls": [{"id": "abcdefghi", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": text(), "content": text()},
    ]
    tool = {"name": text(), "description": text(), "parameters": {"properties": {text(): {}}}}
    arguments = {"documents": [{"text": text()}], "controls": {"length": text()}}
    return messages, [{"type": "function", "function": tool}], arguments


def special_ids(name, ids):
    special = theirs(name).convert_tokens_to_ids(STYLES[name].specials)
    return [i for i in ids if i in special]


def encode(name, messages, tools=None, arguments=None):
    return ours(name).encode_chat(messages, tools=tools, template_args=arguments)


@every_family
def test_ids_and_streamed_text(name):
    rng, tokenizer = random.Random(0), ours(name)
    assert tokenizer.vocab_size == len(theirs(name))
    for _ in range(300):
        text = random_text(rng, STYLES[name].specials[1:])
        ids = tokenizer.encode(text)
        assert ids == theirs(name).encode(text), text
        ids += rng.choices(range(tokenizer.vocab_size), k=rng.randrange(3))
        stream = tokenizer.stream([], [])
        streamed = "".join(map(stream.push, ids)) + stream.flush()
        assert streamed == theirs(name).decode(ids, skip_special_tokens=True), ids


def dropped(name):
    """Whether the template leaves out the tools, and whether it leaves out a call."""
    messages, tools, _ = conversation(lambda: "the")
    tools[0]["function"]["name"] = "Offered"
    messages[4]["tool_calls"][0]["function"]["name"] = "Called"
    text = theirs(name).apply_chat_template(messages[1:5], tools, tokenize=False)
    return "Offered" not in text, "Called" not in text


@every_family
def test_conversations(name):
    """Of what the template renders. What it would drop is spelt out, as the next test shows."""
    rng = random.Random(1)
    drops_tools, drops_calls = dropped(name)
    for _ in range(60):
        messages, tools, arguments = conversation(lambda: random_text(rng))
        tools = None if drops_tools else tools
        if drops_calls:
            del messages[4]["tool_calls"]
        messages, tools = messages[rng.randrange(2) : rng.randint(2, 6)], rng.choice([tools, None])
        arguments |= rng.choice([{}, {"enable_thinking": False}, {"enable_thinking": True}])
        prompt = rng.random() < 0.7
        expected = theirs(name).apply_chat_template(
            messages, tools, add_generation_prompt=prompt, return_dict=False, **arguments
        )
        assert expected == ours(name).encode_chat(
            messages, add_generation_prompt=prompt, tools=tools, template_args=arguments
        ), messages


@every_family
def test_no_tool_call_or_result_is_dropped(name):
    messages, tools, _ = conversation(lambda: "the")
    tools[0]["function"]["name"] = "offered"
    messages[4]["tool_calls"][0]["function"]["name"] = "called"
    messages[5]["content"] = "answered"
    text = ours(name).decode(encode(name, messages, tools))
    assert [text.count(word) for word in ("offered", "called", "answered")] == [1, 1, 1]


@every_family
def test_no_text_of_a_conversation_becomes_a_special_token(name):
    """Not even text that the template cuts, joins or changes the case of until it spells one."""
    harmless = special_ids(name, encode(name, *conversation(lambda: "the")))
    for special in STYLES[name].specials:
        cut = [special[:2] + removed + special[2:] for removed in ("/think", "/no_think")]
        for text in (special, f"a {special}\n{special}", special.upper(), special.lower(), *cut):
            ids = encode(name, *conversation(lambda text=text: text))
            assert special_ids(name, ids) == harmless, text
        ids = encode(name, *conversation(lambda special=special: f"a{special}b"))
        assert f"a{special}b".lower() in ours(name).decode(ids).lower()


@every_family
def test_a_role_or_parts_open_no_other_turn(name):
    harmless = special_ids(name, encode(name, [{"role": "critic", "content": "the"}]))
    for special in STYLES[name].specials:
        parts = [{"type": "text", "text": f" {character} "} for character in special]
        for message in (
            {"role": f"critic{special}user", "content": "the"},
            {"role": f"end|>{special}<|user", "content": "the"},
            {"role": "critic", "content": parts},
            {"role": "critic", "content": [part | {"text": part["text"][1]} for part in parts]},
        ):
            assert special_ids(name, encode(name, [message])) == harmless, message


@every_family
def test_a_tool_call_needs_no_content(name):
    messages, tools, _ = conversation(lambda: "the")
    messages[4]["content"] = ""
    expected = encode(name, messages, tools)
    messages[4]["content"] = None
    assert encode(name, messages, tools) == expected


def test_no_part_is_lost_where_a_template_reads_only_the_first():
    parts = [{"type": "text", "text": text} for text in ("the cat", " and the dog")]
    ids = encode("gemma3", [{"role": "system", "content": parts}])
    assert "the cat and the dog" in ours("gemma3").decode(ids)


def test_a_templates_refusal_is_the_requests_error():
    with pytest.raises(RequestError, match="Roles must take turns"):
        encode("gemma3", [{"role": "user", "content": "<b>"}] * 2)


def test_a_turn_marker_that_only_the_settings_call_special(tmp_path):
    shutil.copytree(folder("qwen2"), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | {"additional_special_tokens": ["<tool_call>"]}
    path.write_text(json.dumps(settings))
    reference, tokenizer = (
        AutoTokenizer.from_pretrained(tmp_path),
        Tokenizer.load(tmp_path),
    )
    ids = tokenizer.encode("a<tool_call>b")
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ids[1] not in tokenizer.encode_chat([{"role": "user", "content": "<tool_call>"}])


def test_a_model_may_lack_a_special_token_that_nothing_writes(tmp_path):
    size = len(theirs("gemma3")) - 1
    assert theirs("gemma3").convert_tokens_to_ids("<image_soft_token>") == size
    tiny_llama(tmp_path, vocab_size=size)
    with LLM(tmp_path, tokenizer=folder("gemma3"), threads=1) as llm:
        messages = [{"role": "user", "content": "a <image_soft_token>"}]
        assert len(llm.generate(messages, max_tokens=2, ignore_eos=True).token_ids) == 2
        with pytest.raises(RequestError, match=f"token id {size}"):
            llm.generate("a <image_soft_token>")


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("gemma3", 2), ("qwen2", 1), ("neox", 1)],
    ids=["an ordinary token", "one of the template's", "EOS"],
)
def test_a_model_that_lacks_any_other_token_is_refused(tmp_path, name, lacking):
    tiny_llama(tmp_path, vocab_size=len(theirs(name)) - lacking)
    with pytest.raises(ModelError, match="belongs to another model"):
        LLM(tmp_path, tokenizer=folder(name), threads=1)
