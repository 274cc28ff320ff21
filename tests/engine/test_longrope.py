"""LongRoPE: however a sequence came by its length, it gives what a fresh run on its ids gives."""

import numpy as np
import pytest
import torch
from checkpoints import longrope, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from small_engines import SAMPLED, assert_idle, audit, cold, ids, small

from kvdecode import SamplingParams

SHORT = 70  # inside a page


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return folder, tiny("phi3", folder, **longrope(SHORT))


@pytest.fixture(scope="module")
def folder(phi):
    return phi[0]


def fresh(folder, tokens):
    return cold(folder).logits(tokens)[-1]


def watched(seen, **fields):
    return SamplingParams(logits_processor=lambda _, row: seen.append(row.copy()), **fields)


@pytest.mark.parametrize("length", [SHORT - 1, SHORT, SHORT + 1, 200])
def test_logits_and_scores_match_transformers_on_both_sides(phi, length):
    folder, model = phi
    tokens = ids(length)
    expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
    scores = expected.log_softmax(1)[range(length - 1), tokens[1:]]
    llm = small(folder, 8, step_tokens=16)
    np.testing.assert_allclose(llm.logits(tokens), expected, atol=2e-4)
    np.testing.assert_allclose(llm.score(tokens), scores, atol=2e-4)
    entries = llm.generate(tokens, max_tokens=3, prompt_logprobs=0).prompt_logprobs
    np.testing.assert_allclose([entry.logprob for entry in entries], scores, atol=2e-4)


@pytest.mark.parametrize("pages", [4, 16])
def test_a_batch_crosses_at_different_steps(folder, pages):
    llm = small(folder, pages, step_tokens=24)
    prompts = [ids(length) for length in (SHORT - 6, SHORT, SHORT + 9, 5)]
    seen = [[] for _ in prompts]
    done = llm.generate_batch(prompts, [watched(s, max_tokens=10, **SAMPLED) for s in seen])
    for prompt, completion, rows in zip(prompts, done, seen, strict=True):
        expected = [fresh(folder, prompt + completion.token_ids[:i]) for i in range(10)]
        np.testing.assert_array_equal(rows, expected)
    assert_idle(llm)


def test_pages_are_shared_on_each_side_and_never_across(folder):
    llm, tokens = small(folder, 16), ids(90)

    def reused(length):
        seen = []
        completion = llm.generate(tokens[:length], watched(seen, max_tokens=1))
        np.testing.assert_array_equal(seen[0], fresh(folder, tokens[:length]))
        return completion.cached_tokens

    assert [reused(length) for length in (40, 90, SHORT, SHORT + 1, 66)] == [0, 0, 32, 64, 64]


@pytest.mark.parametrize("drafter", ["ngram", "model", "self"])
@pytest.mark.parametrize("length", range(SHORT - 12, SHORT - 8))
def test_no_draft_reaches_across(folder, drafter, length):
    llm = small(folder, 8, speculate=folder if drafter == "model" else drafter)
    prompt = [7] * length if drafter == "ngram" else ids(length)
    fields = {"max_tokens": 30, "logprobs": 2}
    fields |= SAMPLED if drafter == "model" else {"logit_bias": {7: 60}}
    assert (
        llm.generate(prompt, **fields).logprobs == cold(folder).generate(prompt, **fields).logprobs
    )
    assert llm.stats().accepted_tokens > 10
    assert_idle(llm)


def test_a_shift_makes_a_sequence_short_again(folder):
    llm = small(folder, 8, max_length=80)
    held, seen = ids(66), []
    done = llm.generate(held, watched(seen, max_tokens=40, overflow="shift", **SAMPLED))
    for row, token in zip(seen, done.token_ids, strict=True):
        if len(held) == 80:
            del held[20:50]
        np.testing.assert_array_equal(row, fresh(folder, held))
        held.append(token)
    assert len(held) > SHORT


MOVES = st.sampled_from(["append", "generate", "rewind", "fork", "restore"])


@settings(max_examples=25)
@given(st.lists(st.tuples(MOVES, st.integers(1, 6)), min_size=3, max_size=8), st.booleans())
def test_a_context_wanders_over_the_boundary(folder, tmp_path_factory, moves, prefix_cache):
    llm = small(folder, 16, prefix_cache=prefix_cache)
    contexts = [llm.context()]
    contexts[0].append(ids(SHORT - 2))
    for move, count in moves:
        context = contexts[-1]
        before = context.token_ids
        if move == "append":
            context.append(ids(count, seed=count))
        elif move == "generate":
            expected = cold(folder).generate(before, max_tokens=count, **SAMPLED).token_ids
            assert context.generate(max_tokens=count, **SAMPLED).token_ids == expected
        elif move == "rewind":
            context.rewind(len(before) - count)
        elif move == "fork":
            contexts.append(context.fork())
        else:
            context.save(path := tmp_path_factory.mktemp("saved") / "context")
            contexts.append(llm.restore(path))
        audit(llm)
    for context in contexts:
        np.testing.assert_array_equal(context.logits(), fresh(folder, context.token_ids))


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_saved_kv_is_used_on_both_sides(folder, tmp_path, length):
    context = small(folder, 8).context()
    context.append(ids(length - 3))
    context.generate(max_tokens=3, **SAMPLED)
    context.save(tmp_path / "context")
    llm = small(folder, 8)
    logits = llm.restore(tmp_path / "context").logits()
    np.testing.assert_array_equal(logits, fresh(folder, context.token_ids))
    assert llm.stats().computed_tokens == 1
