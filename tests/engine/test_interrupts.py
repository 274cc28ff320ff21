"""A Ctrl-C at any point of a call spoils nothing else."""

import itertools
import sys
from pathlib import Path

import pytest
from small_engines import REPETITIVE, SAMPLED, assert_idle, audit, cold, ids, small

import kvdecode
from kvdecode.engine.acceptance import Acceptance

PACKAGE = str(Path(kvdecode.__file__).parent)
SHIFTING = SAMPLED | {"max_tokens": 5, "overflow": "shift", "logprobs": 1, "stop": "never"}


def interrupted(call, point):
    """Raise where Python handles signals: as a function starts, and as a built-in returns."""
    events = itertools.count()

    def profile(frame, event, _):
        made = frame.f_code.co_filename == "<string>"  # such as a dataclass's `__eq__`
        ours = (frame.f_back if made else frame).f_code.co_filename.startswith(PACKAGE)
        if ours and event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > point  # a finaliser swallows it


CALLS = {
    "generate": lambda llm, _: llm.generate(ids(3), max_tokens=2),
    "stream": lambda llm, _: list(llm.stream(ids(3), max_tokens=2)),
    "append": lambda _, context: context.append(ids(4)),
    "reply": lambda _, context: context.generate(max_tokens=2, **SAMPLED),
    "rewind": lambda _, context: context.rewind(5),
    "fork": lambda _, context: context.fork().close(),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_anywhere(talker, name):
    llm, alone = small(talker, 4, max_length=34), cold(talker, 34)
    others = [
        (ids(33, 1), SHIFTING),
        (ids(3, 2), SHIFTING | {"max_tokens": 2, "prompt_logprobs": 1}),
    ]
    expected = [alone.generate(prompt, **params) for prompt, params in others]
    start = ids(29, 3)
    with llm.context() as context:
        context.append(start)
        CALLS[name](llm, context)
        outcomes = {tuple(held): alone.logits(held)[-1] for held in (start, context.token_ids)}

    for point in itertools.count(0, 1 if name in ("generate", "rewind", "fork") else 5):
        with llm.context() as context:
            context.append(start)
            streams = [llm.stream(prompt, **params) for prompt, params in others]
            hit = interrupted(lambda: CALLS[name](llm, context), point)
            for stream, wanted in zip(streams, expected, strict=True):
                deltas = list(stream)
                assert [token for delta in deltas for token in delta.token_ids] == wanted.token_ids
                assert "".join(delta.text for delta in deltas) == wanted.text
                assert deltas[-1].completion.logprobs == wanted.logprobs
                assert deltas[-1].completion.prompt_logprobs == wanted.prompt_logprobs
            assert (context.logits() == outcomes[tuple(context.token_ids)]).all()
            audit(llm)
        if not hit:
            break
    assert point > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("drafter", ["ngram", "model", "self"])
def test_an_interrupt_amid_drafts(folder, cousin, drafter):
    speculate = cousin if drafter == "model" else drafter
    llm, alone = small(folder, 4, max_length=40, speculate=speculate), cold(folder, 40)
    prompt = [7, 7, 8] * 10 if drafter == "ngram" else ids(30)
    params = {"ngram": REPETITIVE, "model": SAMPLED, "self": {"logit_bias": {7: 60}}}[drafter]
    params = params | {"max_tokens": 7, "logprobs": 1}
    wanted = alone.generate(prompt, **params)

    for point in itertools.count():
        stream = llm.stream(prompt, **params)
        deltas = [next(stream)]
        speculator = llm._loop.speculator
        speculator._acceptance, speculator._streak, speculator._balance = Acceptance(), 0, 0
        before = llm.stats()
        hit = interrupted(lambda: llm._loop.step_unless(lambda: False), point)
        after = llm.stats()
        deltas += stream
        assert [token for delta in deltas for token in delta.token_ids] == wanted.token_ids
        assert deltas[-1].completion.logprobs == wanted.logprobs
        assert_idle(llm)
        if not hit:
            break
    assert after.accepted_tokens > before.accepted_tokens


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_an_interrupt_in_the_model_keeps_the_cache(folder, monkeypatch, speculate):
    llm = small(folder, 8, speculate=speculate)
    context = llm.context()
    context.append([3, 4] * 48)

    class Interrupting:
        def step(self, rows, ahead):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._loop.runner, "native", Interrupting())
        context.generate()
    assert context.generate(max_tokens=1).cached_tokens == 95
    audit(llm)


def test_an_interrupted_engine_step_loses_no_delta(talker):
    llm, params = small(talker, 4), SAMPLED | {"max_tokens": 2}
    wanted = [cold(talker).generate(ids(3, seed), **params) for seed in range(2)]
    for point in itertools.count():
        requests = [llm.engine.submit(ids(3, seed), **params) for seed in range(2)]
        deltas = llm.engine.step()
        hit = interrupted(lambda into=deltas: into.extend(llm.engine.step()), point)
        while llm.engine.pending:
            deltas += llm.engine.step()
        for request, completion in zip(requests, wanted, strict=True):
            own = [delta for delta in deltas if delta.request_id == request]
            assert [delta.token_ids for delta in own] == [[t] for t in completion.token_ids]
            assert "".join(delta.text for delta in own) == completion.text
        assert_idle(llm)
        if not hit:
            break
    assert point > 20
