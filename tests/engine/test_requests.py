"""Stop strings, processors, invalid parameters and asyncio."""

import asyncio
import math

import numpy as np
import pytest
from small_engines import SAMPLED, assert_idle, cold, ids, small

from kvdecode import AsyncLLM, NumericsError, RequestError, SamplingParams


def fail(_ids, _logits):
    raise ZeroDivisionError("from the processor")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("t sa", "the ca", "stop"),
        ("ca", "the ", "stop"),
        (["mat", "sat on"], "the cat ", "stop"),
        ("the mat!", "the cat sat on the mat", "length"),
    ],
)
def test_stop_strings(talker, stop, text, reason):
    llm = cold(talker)
    script = llm.tokenize("the cat sat on the mat")

    def recite(known, logits):
        logits[script[len(known) - 1]] = 1e4

    deltas = list(llm.stream([1], stop=stop, max_tokens=len(script), logits_processor=recite))
    assert "".join(delta.text for delta in deltas) == deltas[-1].completion.text == text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]


def test_a_processor_fails_only_its_own_request(folder):
    llm = small(folder, 8)
    processors = [fail, lambda _, row: row.fill(np.nan), lambda *_: llm.generate([3]), None]
    params = [SamplingParams(logits_processor=each, max_tokens=5) for each in processors]
    done = llm.generate_batch([ids(9)] * 4, params)
    errors = [ZeroDivisionError, NumericsError, RequestError, type(None)]
    assert [type(completion.error) for completion in done] == errors
    assert "in fail" in done[0].error.__notes__[0]
    assert done[3].token_ids == cold(folder).generate(ids(9), max_tokens=5).token_ids
    with pytest.raises(ZeroDivisionError):
        llm.generate(ids(9), logits_processor=fail)
    with pytest.raises(ZeroDivisionError):
        list(llm.stream(ids(9), logits_processor=fail))
    assert_idle(llm)


def test_only_the_processors_own_tracebacks_become_notes(folder):
    def wrap(*arguments):
        try:
            fail(*arguments)
        except ZeroDivisionError as error:
            raise LookupError from error

    try:
        raise OSError
    except OSError as outer:
        (completion,) = cold(folder).generate_batch([[3]], logits_processor=wrap)
        assert outer.__traceback__ is not None
    assert completion.error.__traceback__ is completion.error.__cause__.__traceback__ is None


INVALID = {
    "temperature": [-1, math.nan, math.inf, "1"],
    "top_p": [0, 1.5, math.nan],
    "top_k": [-1, 1.5],
    "min_p": [2],
    "max_tokens": [-1, True],
    "repetition_penalty": [0],
    "presence_penalty": [math.nan],
    "logit_bias": [{311: 1}, {-1: 1}, {3: math.nan}, [3]],
    "stop_token_ids": [[311], [-1], 3],
    "stop": ["", [3]],
    "seed": [0.5],
    "logits_processor": [3],
    "overflow": ["wrap"],
    "temprature": [1],
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_parameters_are_refused_at_submission(folder, name):
    llm = small(folder, 2)
    context = llm.context()
    for value in INVALID[name]:
        for call in (llm.generate, llm.stream, llm.engine.submit):
            with pytest.raises(RequestError, match=name):
                call([3], **{name: value})
        with pytest.raises(RequestError, match=name):
            llm.generate_batch([[3], [4]], **{name: value})
        with pytest.raises(RequestError, match=name):
            context.generate(**{name: value})
    assert (llm.stats().steps, context.token_ids) == (0, [])
    assert_idle(llm)


def test_async_calls_match_blocking_ones(folder):
    llm, params = AsyncLLM(small(folder, 8)), SAMPLED | {"max_tokens": 20}

    async def streamed():
        return [token async for delta in llm.stream(ids(9), **params) for token in delta.token_ids]

    async def main():
        failing = llm.generate(ids(9), logits_processor=fail)
        return await asyncio.gather(
            llm.generate(ids(9), **params), streamed(), failing, return_exceptions=True
        )

    completion, tokens, error = asyncio.run(main())
    assert completion.token_ids == tokens == cold(folder).generate(ids(9), **params).token_ids
    assert isinstance(error, ZeroDivisionError)


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_an_async_task_frees_its_request(folder, streamed):
    llm, endless = AsyncLLM(small(folder, 4, max_batch=1)), SAMPLED | {"overflow": "shift"}

    async def read():
        async for _ in llm.stream(ids(9), **endless):
            pass

    async def main():
        task = asyncio.create_task(read() if streamed else llm.generate(ids(9), **endless))
        while not llm.llm.stats().generated_tokens:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait_for(llm.generate(ids(9), max_tokens=1), 60)  # needs the only place

    asyncio.run(main())
    assert_idle(llm.llm)
