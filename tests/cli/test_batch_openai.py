"""OpenAI Batch files. The server says what each response should be, and OpenAI's types read it."""

import pytest
from batch_runs import jsonl, records
from openai.types import Completion
from openai.types.chat import ChatCompletion
from starlette.testclient import TestClient

from kvdecode.errors import RequestError
from kvdecode.server import create_app

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]


def line(name, url=CHAT, **body):
    body = {"model": "gpt-4o", **({"messages": HELLO} if url == CHAT else {})} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def choices(result):
    return result["response"]["body"]["choices"]


def test_responses_and_errors_are_the_servers(batch, llm):
    given = {"seed": 3, "temperature": 0.7, "max_tokens": 4}
    lines = [
        line("chat", n=2, **given),
        line("text", TEXT, prompt=["a", "b"], echo=True, **given),
        line("bad", top_p=7),
        line("long", TEXT, prompt="a" * 600, **given),
    ]
    results = records(batch(jsonl(*lines), failed=2))
    client = TestClient(create_app(llm), "http://127.0.0.1")
    for asked, result in zip(lines, results, strict=True):
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert (result["custom_id"], result["error"]) == (asked["custom_id"], None)
        wanted, found = client.post(asked["url"], json=asked["body"]), result["response"]
        assert found["status_code"] == wanted.status_code
        part = "choices" if wanted.is_success else "error"
        assert found["body"][part] == wanted.json()[part]
    assert len(ChatCompletion.model_validate(results[0]["response"]["body"]).choices) == 2
    assert Completion.model_validate(results[1]["response"]["body"]).usage.prompt_tokens == 2


def test_a_faulty_line_fails_alone_and_a_rerun_keeps_the_rest(batch):
    faulty = {
        "custom_id 'a'": line("a"),
        "url must be": line("b", "/v1/embeddings"),
        "must be a string": line(None),
        "POST": line("c") | {"method": "GET"},
        "JSON object": line("d") | {"body": []},
    }
    data = b"{\n" + jsonl(line("a"), *faulty.values(), line("e", stream=True))
    broken, good, *rest, streamed = records(batch(data, failed=7))
    assert broken["error"]["code"] == "invalid_json_line"
    for words, result in zip(faulty, rest, strict=True):
        assert result["response"] is None
        assert words in result["error"]["message"]
    assert streamed["response"]["body"]["error"]["param"] == "stream"
    mended = records(batch(jsonl(line("b"), line("a"))))
    assert (mended[0]["response"]["status_code"], mended[1]) == (200, good)
    with pytest.raises(RequestError, match="must be JSON Lines"):
        batch(data, out="out.csv")


def test_options_fill_in_what_a_body_leaves_out(batch):
    lines = [line("a"), line("b", max_completion_tokens=2), line("c", TEXT, prompt="a")]
    options = ["--ignore-eos", "--chat", "--system", "be"]
    usages = [r["response"]["body"]["usage"] for r in records(batch(jsonl(*lines), *options))]
    assert [usage["completion_tokens"] for usage in usages] == [6, 2, 6]
    assert usages[0]["prompt_tokens"] == len("system:be;user:hi;assistant:")


def test_more_rows_than_the_window_keep_their_order_and_their_seeds(batch):
    data = jsonl(*(line(str(i), ignore_eos=True) for i in range(40)))
    narrow, wide = (records(batch(data, "--max-batch", n, out=n)) for n in "18")
    assert [result["custom_id"] for result in narrow] == [str(i) for i in range(40)]
    assert list(map(choices, narrow)) == list(map(choices, wide))
    assert len({str(choices(result)) for result in narrow}) > 30
