"""Schemas as pydantic and zod write them. pydantic, or else jsonschema and re, is the judge."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from guided_models import record
from pydantic import BaseModel, Field

from kvdecode import RequestError, SamplingParams
from kvdecode.text.grammar.string_patterns import patterns_of


class Colour(enum.Enum):
    RED, GREEN, BLUE = "r", "g", "b"


class Leaf(BaseModel):
    kind: Literal["leaf", "bud"] = "leaf"


class Twig(BaseModel, extra="forbid"):
    kind: Literal["twig"] = "twig"
    on: Annotated["Leaf | Twig", Field(discriminator="kind", description="Next")]


class Stone(BaseModel, extra="forbid"):
    kind: Literal["stone"]
    size: Literal[1]


class Rock(BaseModel, extra="forbid"):
    kind: Literal["stone"]
    size: Literal[2]


class Garden(BaseModel, extra="forbid"):
    has: Twig | Annotated[Stone | Rock, Field(discriminator="size")] = Field(discriminator="kind")


def texts(llm, schema, count=8):
    closing = {llm.tokenize(mark)[-1]: 3 for mark in '"]}@.:'} | {2: 9}
    each = [SamplingParams(temperature=1, seed=seed, logit_bias=closing) for seed in range(count)]
    done = llm.generate_batch(["the"] * count, each, json_schema=schema, max_tokens=120)
    assert not any(one.error for one in done)
    whole = [one.text for one in done if one.finish_reason == "stop"]
    assert len(whole) >= count // 4
    return whole


def test_tagged_unions_nest_recur_and_always_have_their_tags(llm):
    kinds = {type(Garden.model_validate_json(text).has) for text in texts(llm, Garden, 40)}
    assert kinds == {Twig, Stone, Rock}


@pytest.mark.parametrize(
    "kind",
    [
        *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
        *(uuid.UUID, pydantic.UUID4, pydantic.HttpUrl, pydantic.AnyUrl, pydantic.IPvAnyAddress),
        *(ipaddress.IPv4Interface, ipaddress.IPv6Interface, pydantic.Base64Bytes),
        *(pydantic.Base64UrlBytes, pydantic.SecretStr, Path, bytes, Fraction),
        *(tuple[bool, Colour], Annotated[set[Colour], Field(min_length=2)], dict[Colour, bool]),
        *(dict[uuid.UUID, bool], dict[Annotated[str, Field(max_length=2)], bool]),
    ],
    ids=lambda kind: str(kind)[-30:],
)
def test_pydantic_accepts_what_is_generated(llm, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in texts(llm, adapter.json_schema()):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("limits", "rest"),
    [
        ({}, r"\d*\.?\d*$"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$"),
        ({"max_digits": 3}, r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)"),
        (
            {"max_digits": 5, "decimal_places": 2},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
        ),
    ],
)
def test_decimals_as_pydantic_2_12_writes_them(llm, limits, rest):
    schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + rest}
    for text in texts(llm, schema):
        pydantic.TypeAdapter(Annotated[Decimal, Field(**limits)]).validate_json(text)
        jsonschema.validate(json.loads(text), schema)


def test_dates_are_those_of_the_calendar():
    [pattern] = patterns_of({"format": "date"}, "")
    for year in (0, 1, 1900, 2000, 2023, 2024):
        days = (f"{year:04}-{month:02}-{day:02}" for month in range(14) for day in range(33))
        start = datetime.date(year or 1, 1, 1)
        real = (start + datetime.timedelta(n) for n in range(366))
        assert [*filter(re.compile(pattern).match, days)] == [
            day.isoformat() for day in real if day.year == year
        ]


def string(name, pattern):
    return {"type": "string", "format": name, "pattern": pattern}


SAFE = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
TAGGED = [record(k={"type": "string", "const": tag}) for tag in "ab"]
ZOD = [
    string(
        "email",
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
        r"[A-Za-z]{2,}$",
    ),
    string(
        "duration",
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
        r"(\d+([.,]\d+)?S)?)?)$",
    ),
    string(
        "hostname",
        r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
        r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$",
    ),
    string("time", r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"),
    string("nanoid", "^[a-zA-Z0-9_-]{21}$"),
    string("base64url", "^[A-Za-z0-9_-]*$") | {"contentEncoding": "base64url"},
    {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d).{4,6}$"},
    SAFE,
    {"type": "array", "items": [SAFE, {"type": "null"}], "additionalItems": False},
    record(a={"anyOf": [{"not": {}}, {"type": "boolean"}]}),
    record(a={"oneOf": TAGGED}, b={"$ref": "#/properties/a/oneOf/1"}),
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"definitions": {"n": SAFE | {"id": "n"}}, "allOf": [{"$ref": "#/definitions/n"}]},
    {"oneOf": [SAFE | {"maximum": 0}, {"type": "integer", "exclusiveMinimum": 0, "maximum": 9}]},
]


@pytest.mark.parametrize("schema", ZOD, ids=lambda schema: str(schema)[:50])
def test_zods_schemas(llm, schema):
    for text in texts(llm, schema | {"$schema": "http://json-schema.org/draft-07/schema#"}):
        jsonschema.Draft7Validator(schema).validate(json.loads(text))


def test_zods_emoji(llm):
    schema = string("emoji", r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$")
    assert not any(re.search("[a-zA-Z]", json.loads(text)) for text in texts(llm, schema))


def test_nullable_and_a_reference_with_siblings(llm):
    digit = {"$anchor": "digit", "type": "integer", "minimum": 0}
    for pointer in ("#/$defs/a~1b", "#digit"):
        schema = {"$defs": {"a/b": digit}, "$ref": pointer, "maximum": 1, "nullable": True}
        assert set(texts(llm, schema, 40)) == {"0", "1", "null"}


def test_a_discriminator_does_not_excuse_an_overlap(llm):
    tags = {"$defs": {"a": TAGGED[0], "b": record(k={"enum": ["a", "b"]})}}
    union = {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]}
    with pytest.raises(RequestError, match="oneOf"):
        texts(llm, tags | union | {"discriminator": {"propertyName": "k"}})
