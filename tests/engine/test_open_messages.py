"""`continue_final_message`, against transformers."""

from pathlib import Path

import pytest
from small_engines import small
from transformers import AutoTokenizer

from kvdecode import RequestError
from kvdecode.text import Tokenizer

TEMPLATES = sorted((Path(__file__).parents[1] / "text/templates").glob("*.jinja"))
TEMPLATES = [path for path in TEMPLATES if path.stem != "neox"]  # transformers refuses that one.
QUESTION = {"role": "user", "content": "the cat"}


def begun(content):
    return [QUESTION, {"role": "assistant", "content": content}]


@pytest.fixture(scope="module")
def reference(talker):
    return AutoTokenizer.from_pretrained(talker)


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_it_is_rendered_as_by_transformers(talker, reference, template):
    tokenizer = Tokenizer.load(talker)
    source = tokenizer.templates["default"] = template.read_text("utf-8")
    for messages in (begun("sat on"), begun("the cat \n"), begun(""), [QUESTION]):
        expected = reference.apply_chat_template(
            messages, chat_template=source, continue_final_message=True, return_dict=False
        )
        assert tokenizer.encode_chat(messages, continue_final_message=True) == expected


def test_its_text_stays_text_and_parts_are_text(talker):
    llm, eos = small(talker, 16), Tokenizer.load(talker).named["eos_token"]
    plain = llm.tokenize(begun("a"), continue_final_message=True)
    parts = [{"type": "text", "text": text} for text in ("a", eos)]
    for content in ("a" + eos, parts):
        ids = llm.tokenize(begun(content), continue_final_message=True)
        assert llm.detokenize(ids) == llm.detokenize(plain) + eos
        assert ids.count(2) == plain.count(2)
    done = llm.generate(begun("a"), continue_final_message=True, max_tokens=4)
    assert done.token_ids == llm.generate(plain, max_tokens=4).token_ids


def test_a_context_joins_the_reply_to_it(talker, tmp_path):
    llm = small(talker, 16)
    context = llm.context()
    context.append(begun("sat on"), continue_final_message=True)
    context.append(" the mat")
    context.save(tmp_path / "chat")
    for each in (llm.restore(tmp_path / "chat"), context):
        each.append([QUESTION])
        assert each.token_ids == llm.tokenize([*begun("sat on the mat"), QUESTION])


def test_what_cannot_be_continued_is_refused(talker):
    llm = small(talker, 16)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "now"}}]}
    for prompt, flag, words in (
        ("a", True, "list of messages"),
        (begun("a"), "yes", "True or False"),
        ([QUESTION, call], True, "has tool_calls"),
    ):
        with pytest.raises(RequestError, match=words):
            llm.generate(prompt, continue_final_message=flag)
    tokenizer = Tokenizer.load(talker)
    tokenizer.templates["default"] = "{{ messages[0].content }}"
    with pytest.raises(RequestError, match="drops the last message"):
        tokenizer.encode_chat(begun("a"), continue_final_message=True)
