"""What cannot be enforced is refused at submission, and compiling holds nobody up."""

import json
import socket
import subprocess
import sys
import threading

import jsonschema
import pytest
from guided_models import record

from kvdecode import LLM, RequestError
from kvdecode.text.grammar import compiler

DRAFT_4 = "http://json-schema.org/draft-04/schema#"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strin"}, "json_schema cannot be used: .*strin"),
        ({"required": "a"}, "required"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"type": "string", "format": 5}, "not a string"),
        (record(a={"pattern": "^a(?!b)"}), "properties/a has the pattern .* look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (record(a={"uniqueItems": True}), "json_schema/properties/a has the keyword 'uniqueItems'"),
        ({"anyOf": [{"not": {"type": "null"}}]}, "anyOf/0 has the keyword 'not'"),
        ({"requird": ["a"]}, "Did you mean 'required'"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "uniqueItems"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#/x-a", "x-a": {"requird": []}}, "refers to"),
        ({"$ref": "#"}, "no token"),
        ({"enum": [[2**60 + 1]]}, "beyond 2"),
        ({"minimum": 2**60 + 1}, "beyond 2"),
        ({"propertyNames": {"maxLength": 1, "pattern": "a"}}, "propertyNames"),
        ({"const": "\ud800"}, "json_schema"),
        ({"maximum": float("nan")}, "not valid JSON"),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"items": ' * 200 + "{}" + "}" * 200, "json_schema"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_bad_schema(llm, schema, message):
    with pytest.raises(RequestError, match=message):
        llm.engine.submit("the", json_schema=schema)
    assert not llm.engine.pending


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "a("}, "^regex cannot be used: .* unclosed group.$"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no token"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choices": ["\ud800"]}, "choices"),
        ({"choices": []}, "one or more"),
        ({"choices": "ab"}, "list"),
        ({"grammar": 'a: "a"\nstart: a b'}, 'line 2, column .* unknown name: "b"'),
        ({"grammar": ""}, "grammar cannot be used"),
        ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, "not"),
        ({"regex": "a", "choices": ["a"]}, "cannot be combined"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_bad_constraints(llm, settings, message):
    with pytest.raises(RequestError, match=message):
        llm.engine.submit("the", **settings)


def test_annotations_are_ignored_but_not_properties_or_values_named_like_them(llm):
    value = {"title": "t", "not": 1}
    schema = record(title={"const": value, "description": "d", "x-a": 1}) | {"$schema": DRAFT_4}
    assert llm.generate("the", json_schema=schema).text == '{"title": {"title": "t", "not": 1}}'


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "exclusiveMinimum": 5, "exclusiveMaximum": 2**64},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38},
        {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/png"},
    ],
)
def test_what_schema_generators_write_is_not_refused(llm, schema):
    closing = {llm.tokenize('"')[0]: 20, 2: 20}
    done = llm.generate("the", json_schema=schema, logit_bias=closing, max_tokens=40)
    jsonschema.validate(json.loads(done.text), schema)


def test_no_reference_is_fetched(llm):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for settings in (
            {"json_schema": {"$ref": address}},
            {"grammar": f'start: %json {{"$ref": "{address}"}}'},
        ):
            with pytest.raises(RequestError, match=r"schema\.json"):
                llm.generate("the", **settings)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_long_chains_do_not_overflow_the_stack(llm):
    def rules(count):
        chain = "".join(f'a{i}: "a" a{i + 1}\n' for i in range(count))
        return f'start: a0\n{chain}a{count}: "b"'

    assert set(llm.generate("the", grammar=rules(19_990), max_tokens=3).text) == {"a"}
    links = {f"a{i}": {"items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(3900)}
    schema = {"$ref": "#/$defs/a0", "$defs": links | {"a3900": {}}}
    assert llm.generate("the", json_schema=schema, max_tokens=1).token_ids
    with pytest.raises(RequestError, match="too large"):
        llm.generate("the", grammar=rules(20_000))
    assert threading.stack_size() == 0


def test_others_run_while_one_compiles(llm, monkeypatch):
    started, resume, guide = threading.Event(), threading.Event(), compiler.Guide

    def stalled(*arguments):
        if not started.is_set():
            started.set()
            assert resume.wait(60)
        return guide(*arguments)

    monkeypatch.setattr(compiler, "Guide", stalled)
    texts = []
    thread = threading.Thread(target=lambda: texts.append(llm.generate("a", regex="slow").text))
    thread.start()
    assert started.wait(60)
    texts.append(llm.generate("a", regex="quick").text)
    resume.set()
    thread.join()
    assert texts == ["quick", "slow"]


def test_a_model_without_a_tokenizer(llama):
    with pytest.raises(RequestError, match="no tokenizer"):
        LLM(llama[0], threads=1).generate([5], regex="a")


def test_llguidance_is_needed_only_for_a_constraint(folder_of):
    script = (
        "import sys, kvdecode; sys.modules['llguidance'] = None;"
        "llm = kvdecode.LLM(sys.argv[1], threads=1);"
        "print(llm.generate('a', max_tokens=1).prompt_tokens); llm.generate('a', regex='a')"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script, folder_of()], capture_output=True, text=True
    )
    assert ran.stdout == "1\n"
    assert "RequestError: Structured output needs llguidance" in ran.stderr
