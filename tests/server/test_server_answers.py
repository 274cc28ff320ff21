"""The server's process, through the official client. Transformers and the library are right."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from servers import CHAT, COMPLETIONS, events, user
from starlette.testclient import TestClient

from kvdecode import LLM
from kvdecode.server import create_app

# That is what the client says of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

LONG = {"extra_body": {"ignore_eos": True}}


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model="tiny", max_tokens=12)


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model="tiny")


@pytest.fixture(scope="module")
def reference(chatter):
    return (
        transformers.AutoTokenizer.from_pretrained(chatter),
        transformers.AutoModelForCausalLM.from_pretrained(chatter),
    )


def streamed(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def test_a_chat_answer_is_that_of_transformers(chat, reference):
    tokenizer, model = reference
    messages = [{"role": "system", "content": "Be brief"}, *user("Café?")]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    new = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    answer = chat(messages=messages)
    assert answer.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (answer.model, answer.choices[0].finish_reason) == ("tiny", "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), 12)
    assert usage.total_tokens == len(ids) + 12


def test_32_concurrent_clients_get_what_the_library_gives_alone(chat, alone, server):
    def ask(i):
        options = {"messages": user(f"{i} " * i + "?"), "max_tokens": 150 + i} | LONG
        if i % 2:
            return streamed(chat(stream=True, **options))
        return chat(**options).choices[0].message.content

    before = server.metrics()
    with ThreadPoolExecutor(32) as pool:
        texts = list(pool.map(ask, range(32)))
    for i, text in enumerate(texts):
        expected = alone.generate(user(f"{i} " * i + "?"), max_tokens=150 + i, ignore_eos=True)
        assert text == expected.text
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["steps_total"] < grown["generated_tokens_total"]


def test_answers_have_the_shapes_that_the_client_declares(server):
    body = {"messages": user("hi"), "max_tokens": 4, "n": 2, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate(server.json(CHAT, body), strict=True)
    whole = server.json(COMPLETIONS, {"prompt": "hi", "logprobs": 2})
    Completion.model_validate(whole, strict=True)
    response = server.call(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert response.headers.get_content_type() == "text/event-stream"
    chunks = [ChatCompletionChunk.model_validate(e, strict=True) for e in events(response.text)]
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_opens_with_the_role_and_ends_with_the_usage(chat, usage):
    options = {"messages": user("hello"), "n": 2, "seed": 3}
    whole = chat(**options)
    chunks = list(chat(stream=True, stream_options={"include_usage": usage}, **options))
    if usage:
        last = chunks.pop()
        assert (last.choices, last.usage) == ([], whole.usage)
    assert not any(chunk.usage for chunk in chunks)
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert streamed(chunks, choice.index) == choice.message.content


def test_a_seed_gives_different_samples_repeatably(chat, alone):
    def texts(**options):
        answer = chat(messages=user("hi"), n=4, temperature=1, **LONG, **options)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert answer.usage.completion_tokens == 4 * 12
        return [choice.message.content for choice in answer.choices]

    first = texts(seed=7)
    assert texts(seed=7) == first
    assert len({*first, *texts(seed=8), *texts(), *texts()}) == 16
    settings = {"max_tokens": 12, "temperature": 1, "seed": 7, "ignore_eos": True}
    assert first[0] == alone.generate(user("hi"), **settings).text


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.6},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {40: 100}},
        {"bad_words": [chr(code) for code in range(33, 127)]},
        {"no_repeat_ngram_size": 1},
        {"logit_bias": {0: 100}, "skip_special_tokens": False},
        {"stop_token_ids": list(range(3, 100))},
        {"logit_bias": {2: 100}, "ignore_eos": False, "min_tokens": 5},
    ],
    ids=lambda setting: list(setting)[-1],
)
def test_each_setting_does_what_it_does_in_the_library(complete, alone, setting):
    usual = {"max_tokens": 40, "temperature": 1, "seed": 1, "ignore_eos": True}
    text = complete(prompt="abc", extra_body=usual | setting).choices[0].text
    assert text == alone.generate("abc", **usual | setting).text
    assert text != alone.generate("abc", **usual).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out(complete, alone, stream):
    letters = {"logit_bias": dict.fromkeys(alone.tokenize("abcd"), 100), "seed": 1}
    options = {"prompt": "x", "max_tokens": 40, "temperature": 2} | letters
    text = complete(**options).choices[0].text
    answer = complete(stop=["z", text[20:24]], stream=stream, **options)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == text[: text.index(text[20:24])]
    assert choices[-1].finish_reason == "stop"


def test_lengths_and_their_defaults(chat, complete):
    assert complete(prompt="a", **LONG).usage.completion_tokens == 16
    answer = chat(messages=user("a"), max_tokens=None, max_completion_tokens=3, **LONG)
    assert answer.usage.completion_tokens == 3
    answer = chat(messages=user("a" * 2000), max_tokens=None, **LONG)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (2048, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_are_those_of_transformers(complete, reference, stream):
    tokenizer, model = reference
    ids = tokenizer.encode("aé b")
    new = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)
    expected = model(new).logits[0, :-1].log_softmax(-1).detach()
    answer = complete(prompt="aé b", echo=True, logprobs=2, max_tokens=3, stream=stream)
    (choice,) = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    scores = choice.logprobs
    assert choice.text == tokenizer.decode(new[0])
    assert scores.tokens[:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert scores.text_offset[:6] == [0, 1, 1, 2, 3, 4]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    chosen = expected.gather(1, new[0, 1:, None])[:, 0]
    assert scores.token_logprobs[1:] == pytest.approx(chosen.tolist(), abs=1e-3)
    for top, row in zip(scores.top_logprobs[1:], expected, strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)


def test_a_prompt_can_be_scored_without_a_new_token(complete, alone):
    answer = complete(prompt=[5, 6, 7, 8], echo=True, logprobs=0, max_tokens=0)
    assert answer.choices[0].text == alone.detokenize([5, 6, 7, 8])
    expected = alone.score([5, 6, 7, 8]).tolist()
    assert answer.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected)


def test_chat_logprobs_spell_the_content(chat, alone):
    options = {"messages": user("hi"), "logprobs": True, "top_logprobs": 3}
    choice = chat(**options).choices[0]
    entries = choice.logprobs.content
    raw = bytes(byte for entry in entries for byte in entry.bytes)
    assert raw.decode(errors="replace") == choice.message.content
    expected = alone.generate(user("hi"), max_tokens=12, logprobs=3).logprobs
    for entry, own in zip(entries, expected, strict=True):
        assert entry.logprob == own.logprob
        assert [other.logprob for other in entry.top_logprobs] == list(own.top.values())
    parts = [chunk.choices[0].logprobs for chunk in chat(stream=True, **options)]
    assert [entry for part in parts if part for entry in part.content] == entries


def test_prompts_as_text_or_ids_and_one_or_many(complete, alone):
    texts = ["one", "three"]
    ids = [alone.tokenize(text) for text in texts]
    expected = [alone.generate(text, max_tokens=16).text for text in texts]
    assert complete(prompt=ids[0]).choices[0].text == expected[0]
    for prompts in (texts, ids):
        answer = complete(prompt=prompts, n=2, temperature=0, echo=True)
        assert [(choice.index, choice.text) for choice in answer.choices] == [
            (i, texts[i // 2] + expected[i // 2]) for i in range(4)
        ]
        assert answer.usage.prompt_tokens == 8


def test_parts_the_developer_role_and_template_arguments(chat, alone):
    parts = [{"type": "text", "text": "two "}, {"type": "text", "text": "parts"}]
    given = [{"role": "developer", "content": "Be brief"}, *user(parts)]
    meant = [{"role": "system", "content": "Be brief"}, *user("two parts")]
    arguments = {"template_args": {"title": "T"}}
    answer = chat(messages=given, extra_body=arguments)
    expected = alone.generate(meant, max_tokens=12, **arguments)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == expected.prompt_tokens


def test_a_repeated_prefix_shows_as_cached_tokens(complete):
    usages = [complete(prompt="prefix " * 10 + end, max_tokens=1).usage for end in "ab"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 64]


def test_tokenize_and_detokenize(server, reference):
    tokenizer, _ = reference
    ids = tokenizer.encode("héllo</s>")
    answer = server.json("/tokenize", {"prompt": "héllo</s>"})
    assert answer == {"tokens": ids, "count": len(ids), "max_model_len": 2048}
    assert server.json("/detokenize", {"tokens": ids}) == {"prompt": "héllo</s>"}
    bare = server.json("/detokenize", {"tokens": ids, "skip_special_tokens": True})
    assert bare == {"prompt": "héllo"}
    expected = tokenizer.apply_chat_template(user("hi"), return_dict=False)
    assert server.json("/tokenize", {"messages": user("hi")})["tokens"] == expected


def test_models_and_health(client, server, chat):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 2048
    for call in (partial(client.models.retrieve, "a/b"), partial(chat, messages=user("a"))):
        with pytest.raises(openai.NotFoundError) as caught:
            call(**({} if call.args else {"model": "other"}))
        assert caught.value.code == "model_not_found"
    assert server.json("/health") == {"status": "ok"}
    assert server.call("/health", method="HEAD").status == 200


def test_metrics_count_a_request(server, complete):
    before = server.metrics()
    complete(prompt="m" * 40, max_tokens=5, **LONG)
    after = server.metrics()
    expected = {
        "prompt_tokens_total": 40,
        "generated_tokens_total": 5,
        "sequences_total/length": 1,
        "time_to_first_token_seconds_count": 1,
        "pages_cached": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert (after["running"], after["waiting"], after["pages_used"]) == (0, 0, 0)


def test_the_models_limit_and_biases_hold_unless_the_body_lifts_them(chatter, tmp_path):
    folder = shutil.copytree(chatter, tmp_path / "model")
    config = {"max_new_tokens": 5, "sequence_bias": [[[77], 100.0]]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with LLM(folder, threads=1) as llm:
        client = TestClient(create_app(llm))

        def text(**body):
            return client.post(COMPLETIONS, json={"prompt": "a"} | body).json()["choices"][0][
                "text"
            ]

        assert text() == llm.detokenize([77] * 5) != text(logit_bias={})
        assert text(max_tokens=7) == llm.detokenize([77] * 7)


def test_a_chat_that_outgrows_the_context_goes_on_if_it_may_shift(client, alone):
    turns = [{"role": role, "content": "word " * 40} for role in ["user", "assistant"] * 8]
    messages = [{"role": "system", "content": "Be brief."}, *turns[:-1]]
    asked = {"model": "tiny", "messages": messages, "max_tokens": 6}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.chat.completions.create(**asked)
    reply = client.chat.completions.create(**asked, extra_body={"overflow": "shift"})
    expected = alone.generate(messages, max_tokens=6, overflow="shift")
    assert reply.choices[0].message.content == expected.content
    assert reply.usage.prompt_tokens == expected.prompt_tokens < 2048
