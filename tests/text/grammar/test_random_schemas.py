"""Any schema is either refused or kept to. jsonschema is the judge."""

import json

import jsonschema
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode import RequestError, SamplingParams

names = st.sampled_from(["a", "b", "é", 'q"', "type", ""])
counts = st.integers(0, 3)
numbers = st.integers(-9, 9) | st.sampled_from([-0.5, 0.25, 2.5])
values = st.recursive(
    st.none() | st.booleans() | numbers | names,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=3,
)
types = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
schemas = st.deferred(lambda: st.one_of(*(some(group) for group in GROUPS), some(KEYWORDS)))
several = st.lists(schemas, min_size=1, max_size=2)
GROUPS = [
    {
        "minimum": numbers,
        "maximum": numbers,
        "exclusiveMinimum": numbers,
        "exclusiveMaximum": numbers,
        "multipleOf": st.sampled_from([2, 3, 0.5]),
    },
    {"minLength": counts, "maxLength": counts, "pattern": st.sampled_from(["^a", "b$", "a|^é$"])},
    {"items": schemas | st.just(False), "prefixItems": several, "minItems": counts},
    {
        "properties": st.dictionaries(names, schemas, max_size=2),
        "required": st.lists(names, max_size=2, unique=True),
        "additionalProperties": schemas | st.booleans(),
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "b"]), schemas, max_size=1),
        "propertyNames": st.sampled_from([{"enum": ["a", "é"]}, {"maxLength": 1}]),
        "maxProperties": counts,
        "minProperties": counts,
    },
    {"enum": st.lists(values, max_size=3), "const": values, "maxItems": counts},
    {"anyOf": several, "oneOf": several, "allOf": several},
]
KEYWORDS = {keyword: value for group in GROUPS for keyword, value in group.items()}


@st.composite
def some(draw, keywords):
    chosen = draw(st.lists(st.sampled_from(list(keywords)), max_size=3, unique=True))
    schema = {keyword: draw(keywords[keyword]) for keyword in chosen}
    return schema | ({"type": draw(types)} if draw(st.booleans()) else {})


def whole_texts(llm, schema):
    """Closing marks are favoured, so that most texts end."""
    closing = {llm.tokenize(mark)[0]: 5 for mark in '"]},'} | {2: 9}
    each = [SamplingParams(temperature=1, seed=seed, logit_bias=closing) for seed in range(4)]
    try:
        completions = llm.generate_batch(["the"] * 4, each, json_schema=schema, max_tokens=40)
    except RequestError:
        return []
    assert all(isinstance(done.error, RequestError | None) for done in completions)
    return [done.text for done in completions if done.finish_reason == "stop"]


def test_what_a_random_schema_lets_through_is_valid(llm):
    checked = []

    @settings(max_examples=200)
    @given(schemas)
    def check(schema):
        for text in whole_texts(llm, schema):
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            checked.append(text)

    check()
    assert len(checked) > 200


@given(st.dictionaries(st.sampled_from([*KEYWORDS, "type", "$ref", "$defs"]), values, max_size=3))
def test_keywords_of_the_wrong_type_raise_nothing_but_a_refusal(llm, schema):
    for text in whole_texts(llm, schema):
        json.loads(text)
