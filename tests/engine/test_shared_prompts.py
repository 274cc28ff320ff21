"""Samples of one prompt, and prompts with one beginning, read it once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_engines import PAGE, assert_idle, cold, cramped, ids, small

from kvdecode import LLM, RequestError, SamplingParams
from kvdecode.engine.samples import reseeded

SEEDED = SamplingParams(max_tokens=5, seed=3, temperature=1.0, ignore_eos=True)


def tokens(completions):
    return [each.token_ids for each in completions]


def alone(folder, prompt, n, params=SEEDED):
    return [
        cold(folder).generate(prompt, it).token_ids for it in (params, *reseeded(params, n - 1))
    ]


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("kind", ["folder", "recurrent", "windowed"])
def test_samples_differ_and_share_one_reading(request, kind, prefix_cache):
    folder, prompt = request.getfixturevalue(kind), ids(85)
    llm = LLM(folder, prefix_cache=prefix_cache, max_batch=4, speculate=None, threads=1)
    found = llm.generate_many(prompt, 9, max_tokens=5, seed=3, ignore_eos=True)
    assert tokens(found) == alone(folder, prompt, 9)
    assert len(set(map(tuple, tokens(found)))) == 9
    assert llm.stats().computed_tokens == 84 + 9 * 5
    assert [each.cached_tokens for each in found] == [0, *[84] * 8]
    assert_idle(llm)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 120), min_size=1, max_size=3),
    n=st.integers(1, 4),
    is_recurrent=st.booleans(),
)
def test_a_list_of_prompts_in_a_pool_that_holds_one(folder, recurrent, lengths, n, is_recurrent):
    source, prompts = recurrent if is_recurrent else folder, [ids(length) for length in lengths]
    llm = (cramped if is_recurrent else small)(source, 4, 40, max_length=128)
    found = llm.generate_many(prompts, n, SEEDED)
    assert list(map(tokens, found)) == [alone(source, prompt, n) for prompt in prompts]
    assert_idle(llm)


def test_many_short_prompts_fill_the_batch(folder):
    llm = small(folder, 256)
    llm.generate_many([ids(20, seed) for seed in range(60)], 2, max_tokens=1)
    assert llm.stats().computed_tokens == 60 * (19 + 2)
    assert llm.stats().steps <= 6


def test_each_kind_of_prompt_is_told_from_a_list(talker):
    llm, chat = LLM(talker), [{"role": "user", "content": "the cat"}]
    for prompt in ("the cat", [5, 6], chat):
        one = llm.generate_many(prompt, 2, SEEDED)
        assert list(map(tokens, llm.generate_many([prompt] * 2, 2, SEEDED))) == [tokens(one)] * 2
    assert llm.generate_many([], 2) == []
    assert len({it.text for it in llm.generate_many(chat, 6, max_tokens=6, ignore_eos=True)}) > 1


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ([5], {"n": 0}, "n must"),
        ([5], {"n": 2, "temperature": 0}, "Greedy.*beam_search"),
        ([[5], [999]], {"n": 2}, "Prompt 1"),
    ],
)
def test_bad_calls_do_no_work(folder, prompt, arguments, message):
    llm = small(folder, 4)
    with pytest.raises(RequestError, match=message):
        llm.generate_many(prompt, **arguments)
    assert llm.stats().steps == 0


def test_an_interrupt_frees_the_reading(folder):
    def interrupt(_ids, _logits):
        raise KeyboardInterrupt

    llm = small(folder, 16)
    with pytest.raises(KeyboardInterrupt):
        llm.generate_many([ids(70), ids(70, 1)], 3, logits_processor=interrupt)
    assert_idle(llm)
    assert not llm._loop.scheduler.kept


def test_beginnings_that_lie_far_apart_in_a_call_are_read_once(folder):
    """The pool cannot keep all of them at once."""
    starts = [ids(3 * PAGE, seed) for seed in range(6)]
    prompts = [start + ids(2, row) for row in range(4) for start in starts]
    llm, params = small(folder, 8, max_batch=2), SamplingParams(max_tokens=1)
    assert tokens(llm.generate_batch(prompts, params)) == tokens(
        cold(folder).generate_batch(prompts, params)
    )
    assert llm.stats().computed_tokens == 6 * 3 * PAGE + 2 * len(prompts)


def test_a_beginning_that_ends_within_a_page_is_shared_to_the_token(folder):
    start, llm = ids(PAGE + 25), small(folder, 16)
    prompts = [[*start, 3 + row, *ids(row, row)] for row in range(12)]
    found = [llm.generate(prompt, SEEDED) for prompt in prompts]
    assert tokens(found) == [cold(folder).generate(prompt, SEEDED).token_ids for prompt in prompts]
    assert [each.cached_tokens for each in found] == [0, PAGE, *[len(start)] * 10]
    assert llm.generate([*start[:-9], 0, 0], SEEDED).cached_tokens == len(start) - 9
    assert llm.generate(prompts[0], SEEDED, cache_salt="other").cached_tokens == 0
    assert_idle(llm)
