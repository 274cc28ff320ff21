"""Messages as clients keep them, reshaped to what chat templates take."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from operator import itemgetter

from pydantic_core import from_json

from kvdecode.errors import RequestError
from kvdecode.llm import LLM
from kvdecode.server.api.fields import Object
from kvdecode.text.chat.messages import text_of

_TRIAL = [
    {"role": role, "content": f"trial{i}"}
    for i, role in enumerate(["system", "system", "user", "system", "assistant", "user"])
]


def suited(messages: list[Object], llm: LLM) -> list[Object]:
    if any(m["role"] == "system" for m in messages[1:]) and not _takes_system_anywhere(llm):
        messages = _with_one_system(messages)
    return _with_calls_paired(messages)


def merged(messages: Iterable[Object]) -> list[Object]:
    """One for each turn, where a protocol has several. Some templates make the roles alternate."""
    turns = []
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        turn = {"role": role, "content": paragraphs(map(text_of, run))}
        if reasoning := paragraphs(message.get("reasoning_content") for message in run):
            turn["reasoning_content"] = reasoning
        if calls := [call for message in run for call in message.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        turns.append(turn)
    return turns


def paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))


def call_of(id_: str | None, name: str, arguments: str | Object) -> Object:
    """Templates want the arguments as an object, even those of a call that was cut short."""
    if isinstance(arguments, str):
        arguments = read_arguments(arguments)
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str) -> Object:
    with suppress(ValueError):
        read = from_json(text.strip() or "{}", allow_partial="trailing-strings")
        if isinstance(read, dict):
            return read
    return {"arguments": text}


def _takes_system_anywhere(llm: LLM) -> bool:
    """Found by a trial, since others refuse a later system message, drop it or move it."""
    try:
        text = llm.detokenize(llm.tokenize(_TRIAL))
    except RequestError:
        return False
    return re.findall(r"trial\d", text) == [message["content"] for message in _TRIAL]


def _with_one_system(messages: list[Object]) -> list[Object]:
    """A later one joins the message beside it. At the top, it would void the prefix cache."""
    groups: list[list[Object]] = []
    for message in messages:
        roles = (groups[-1][0]["role"], groups[-1][-1]["role"]) if groups else (None, None)
        if message["role"] != "system" or not groups:
            if message["role"] == "user" and roles == ("user", "system"):
                groups[-1].append(message)
            else:
                groups.append([message])
        elif roles[0] == "assistant":
            groups.append([{"role": "user", "content": ""}, message])
        else:
            groups[-1].append(message)
    return [
        group[0] | {"content": paragraphs(map(text_of, group))} if group[1:] else group[0]
        for group in groups
    ]


def _with_calls_paired(messages: list[Object]) -> list[Object]:
    """Templates tie a result to its call by its id, by its function's name, or by its place."""
    paired: list[Object] = []
    calls: list[Object] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            paired += _in_order(list(group), calls)
            continue
        for message in group:
            calls = [
                call | {"id": call["id"] or f"call_{len(paired)}_{i}"}
                for i, call in enumerate(message.get("tool_calls", ()))
            ]
            paired.append(message | {"tool_calls": calls} if calls else message)
    return paired


def _in_order(results: list[Object], calls: list[Object]) -> list[Object]:
    places = {call["id"]: place for place, call in enumerate(calls)}
    placed = []
    for place, result in enumerate(results):
        # Some servers give all calls one id.
        if (given := result.get("tool_call_id")) and len(places) == len(calls):
            place = places.get(given, len(calls))
        if place < len(calls):
            call = calls[place]
            result = {"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]}
        placed.append((place, result))
    return [result for _, result in sorted(placed, key=itemgetter(0))]
