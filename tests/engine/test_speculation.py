"""Drafts change how many steps a request takes, and nothing else."""

import json
import random
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
from checkpoints import VOCAB_SIZE, tiny_llama
from drafting import eager
from hypothesis import given
from hypothesis import strategies as st
from small_engines import REPETITIVE, SAMPLED, assert_idle, cold, ids, small

from kvdecode import LLM, DeviceError, ModelError, NumericsError, RequestError, SamplingParams
from kvdecode.engine.draft_lengths import Offer, draft_lengths
from kvdecode.engine.ngram_lookup import Lookup
from kvdecode.engine.step_costs import StepCosts

EXPORTS = Path(__file__).parents[1] / "exports" / "data"
CYCLE = list(range(40, 60))
SETTINGS = [
    {"ignore_eos": True},
    SAMPLED,
    REPETITIVE | {"logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.7, "top_k": 9, "seed": 1, "repetition_penalty": 1.3, "presence_penalty": 1},
    {"min_tokens": 21, "logit_bias": {2: 50}},
    SAMPLED | {"overflow": "shift", "max_tokens": 150},
    SAMPLED | {"max_tokens": None},
]


def timeless(completion):
    return replace(completion, time_to_first_token=0, total_time=0, cached_tokens=0)


def forcing(tokens):
    """A processor that makes the sequence `tokens`, over and over."""

    def process(seen, logits):
        logits[tokens[len(seen) % len(tokens)]] = 1e9

    return process


def unrepeating(seen, logits):
    """Every other token is new, so that pairs recur and what follows them never does."""
    logits[7 if len(seen) % 3 else 9 + len(seen) // 3] = 1e9


@pytest.mark.parametrize("drafter", ["ngram", "model", "self"])
def test_the_output_is_that_of_plain_decoding(folder, cousin, drafter):
    llm = small(folder, 9, 40, max_length=96, speculate=cousin if drafter == "model" else drafter)
    prompts = [ids(9 + 4 * i, i) * 2 for i in range(len(SETTINGS))]
    params = [SamplingParams(**{"max_tokens": 45} | own) for own in SETTINGS]
    expected = [timeless(done) for done in cold(folder, 96).generate_batch(prompts, params)]
    assert [timeless(done) for done in map(llm.generate, prompts, params)] == expected
    assert [timeless(done) for done in llm.generate_batch(prompts, params)] == expected
    stats = llm.stats()
    assert 20 < stats.accepted_tokens < stats.drafted_tokens
    assert_idle(llm)


@pytest.mark.parametrize("settings", SETTINGS[:5])
def test_a_draft_model_draws_as_the_request_does(folder, settings, monkeypatch):
    monkeypatch.setattr(Lookup, "chances", lambda *_: [])
    llm = small(folder, 8, speculate=folder)
    model, fed = llm._loop.speculator.drafter, []
    step = model.runner.step
    monkeypatch.setattr(model.runner, "step", lambda rows: fed.append(rows) or step(rows))
    done = llm.generate_batch([ids(20, 1), ids(20, 2)], max_tokens=22, **settings)
    stats = llm.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 20
    assert len(fed[0]) == 2
    read = sum(len(row[0]) for rows in fed for row in rows)
    assert read <= sum(20 + len(completion.token_ids) for completion in done)


@pytest.mark.parametrize("place", range(1, 12))
def test_a_request_ends_inside_a_draft(talker, place):
    llm, alone = small(talker, 4, speculate="ngram"), cold(talker, 128)
    cycle = llm.tokenize("ABCDEFGHIJKLMN")
    for end in (
        {"max_tokens": place},
        {"stop_token_ids": [cycle[place]]},
        {"stop": chr(65 + place)},
    ):
        seen = []

        def process(tokens, logits, seen=seen):
            seen.append(len(tokens))
            forcing(cycle)(tokens, logits)

        deltas = list(llm.stream(cycle * 2, logits_processor=process, **end))
        expected = alone.generate(cycle * 2, logits_processor=forcing(cycle), **end)
        assert timeless(deltas[-1].completion) == timeless(expected)
        assert "".join(delta.text for delta in deltas) == expected.text
        assert seen == list(range(28, 28 + len(expected.token_ids)))
    assert llm.stats().accepted_tokens >= place
    assert_idle(llm)


def test_quoting_takes_few_steps(folder):
    llm = eager(LLM(folder), cheap_tokens=8)
    llm.generate(CYCLE, max_tokens=100, logits_processor=forcing(CYCLE))
    assert llm.stats().steps < 30


def test_a_draft_model_is_tried_again_later(folder):
    llm = eager(LLM(folder, speculate=folder), 0.3, 8)
    for _ in range(5):
        llm.generate([9], max_tokens=100, logits_processor=unrepeating)
    before = llm.stats().accepted_tokens
    for seed in range(3):
        llm.generate(ids(5, seed), max_tokens=100, **SAMPLED)
    assert llm.stats().accepted_tokens - before > 100


def test_drafts_shrink_as_the_batch_grows():
    cost = StepCosts(8).likely
    lengths = [draft_lengths([Offer([0.75] * 7)] * n, n, cost, 99)[0] for n in (1, 2, 4, 32)]
    assert [min(each) for each in lengths] == sorted(map(min, lengths), reverse=True)
    assert lengths[0][0] >= 3
    assert not any(lengths[-1])
    assert sum(draft_lengths([Offer([1] * 7)] * 2, 2, cost, 5)[0]) == 5


def test_drafts_take_no_pages_from_others(folder):
    llm = small(folder, 2, speculate="ngram")
    with llm.context() as context:
        context.append(ids(20))
        llm.generate(CYCLE, max_tokens=13, logits_processor=forcing(CYCLE))
        llm.generate([9, 7, 7] * 10, max_tokens=30, stop_token_ids=[19], logit_bias={19: 99})
        llm.generate([7] * 29, stop_token_ids=[8], logits_processor=forcing([7] * 31 + [8]))
    assert llm.stats().accepted_tokens
    assert llm.stats().preemptions == 0


@given(st.lists(st.integers(0, 3), min_size=2, max_size=60), st.integers(1, 60))
def test_a_lookup_continues_an_earlier_occurrence(tokens, first):
    live = tokens[:first]
    lookup = Lookup(live)
    lookup.chances(3)
    live += tokens[first:]
    places = [end for end in range(2, len(tokens)) if tokens[end - 2 : end] == tokens[-2:]]
    assert bool(lookup.chances(3)) == bool(places)
    if places:
        assert lookup.draft(3) in [(tokens[end:] * 3)[:3] for end in places]


def test_a_bad_result_fails_a_request_only_if_it_is_reached(tmp_path):
    model = tiny_llama(tmp_path)
    bad = VOCAB_SIZE - 1
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[bad, 0] = 1
    model.model.layers[0].self_attn.v_proj.weight[:, 0] = 1e6  # too large for an fp16 cache
    model.save_pretrained(tmp_path / "target")
    llm = eager(LLM(tmp_path / "target", kv_dtype="fp16", speculate="ngram"))
    settings = {"max_tokens": 70, "logits_processor": forcing(CYCLE)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lookup, "draft", lambda _, count: [bad] * count)
        assert llm.generate(CYCLE, **settings).token_ids == (CYCLE * 4)[:70]
        assert llm._loop.speculator._resting
        llm._loop.speculator._resting = 0
        with pytest.raises(NumericsError, match="position 41"):
            llm.generate(CYCLE * 2, logits_processor=forcing([*CYCLE * 2, CYCLE[0], bad]))
    assert_idle(llm)


@pytest.mark.parametrize("fault", ["short", "raises", "nan"])
def test_a_draft_model_that_cannot_go_on_only_stops_drafting(folder, tmp_path, fault, monkeypatch):
    model = tiny_llama(tmp_path, max_position_embeddings=30)
    if fault == "nan":
        model.lm_head.weight.zero_()
        model.save_pretrained(tmp_path)
    llm = small(folder, 4, speculate=tmp_path)

    def fail(rows):
        raise DeviceError("out of memory")

    if fault == "raises":
        monkeypatch.setattr(llm._loop.speculator.drafter.runner, "step", fail)
    expected = cold(folder).generate(ids(9), max_tokens=60, **SAMPLED).token_ids
    assert llm.generate(ids(9), max_tokens=60, **SAMPLED).token_ids == expected
    assert (llm.stats().accepted_tokens > 10) == (fault == "short")
    assert_idle(llm)


def test_a_draft_model_must_share_the_vocabulary(folder, talker, tmp_path):
    tiny_llama(tmp_path / "wider", vocab_size=320, seed=1)
    with pytest.raises(ModelError, match=r"wider cannot draft.*320 tokens, not 311"):
        LLM(folder, speculate=tmp_path / "wider")

    shutil.copy(talker / "tokenizer.json", tmp_path / "wider")
    for target, draft in [(talker, tmp_path / "wider"), (tmp_path / "wider", talker)]:
        settings = SAMPLED | {"max_tokens": 90}
        expected = cold(target).generate([5], **settings).token_ids
        assert small(target, 4, speculate=draft).generate([5], **settings).token_ids == expected

    definition = json.loads((talker / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab["A"], vocab["B"] = vocab["B"], vocab["A"]
    (tmp_path / "wider" / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ModelError, match="same ids to other tokens"):
        LLM(talker, speculate=tmp_path / "wider")


def test_bad_arguments(folder, tmp_path):
    for value in (True, False, 4, ""):
        with pytest.raises(RequestError, match="speculate must be"):
            LLM(folder, speculate=value)
    with pytest.raises(ModelError, match='speculate takes "auto"'):
        LLM(folder, speculate=tmp_path)


@pytest.mark.parametrize("drafter", ["model", "self"])
def test_closing_frees_the_drafter(folder, drafter):
    llm = small(folder, 4, speculate=folder if drafter == "model" else drafter)
    memory = weakref.ref(llm._loop.speculator.drafter.runner.native)
    llm.generate([3], max_tokens=9)
    llm.close()
    assert memory() is None


@pytest.mark.parametrize("name", ["genai-phi3-int4", "optimum-merged-gpt2", "optimum1-bloom"])
def test_an_export_checks_drafts(name, monkeypatch):
    llm = eager(LLM(EXPORTS / name, rewrite=False, speculate=EXPORTS / name))
    model = llm._loop.speculator.drafter
    step = model.step

    def spoil(drafts):
        return [(d, token if len(d.tokens) < 2 else 5, logits) for d, token, logits in step(drafts)]

    monkeypatch.setattr(model, "step", spoil)
    for case in json.loads((EXPORTS / name / "expected.json").read_text())["cases"]:
        done = llm.generate(case["prompt"], max_tokens=24, temperature=0, ignore_eos=True)
        assert done.token_ids == case["greedy"]
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_an_export_that_takes_one_token_at_a_time_decodes_plainly():
    with pytest.warns(UserWarning, match="speculate is ignored"):
        llm = LLM(EXPORTS / "static-cache", rewrite=False, speculate="ngram")
    llm.generate([3, 4] * 3, max_tokens=5)
    assert llm.stats().drafted_tokens == 0


@pytest.mark.parametrize("name", ["static-cache", "genai-phi3-int4"])
@pytest.mark.filterwarnings("error")
def test_by_default_nothing_is_drafted_where_that_would_change_bits(name):
    llm = LLM(EXPORTS / name, rewrite=False)
    llm.generate([7] * 6, max_tokens=20, logit_bias={7: 60})
    assert llm.stats().drafted_tokens == 0


@pytest.mark.parametrize("speculate", [None, "none"])
def test_none_is_none(folder, speculate):
    llm = LLM(folder, speculate=speculate)
    llm.generate(CYCLE * 2, max_tokens=20, logits_processor=forcing(CYCLE))
    assert llm.stats().steps == 20


class Machine:
    """A clock that only steps move, by `cost` of their tokens, at a pace that keeps changing."""

    def __init__(self, llm, cost, price=0.3):
        self.now = self.work = 0.0
        self._random, self._pace = random.Random(0), 0.1
        speculator = llm._loop.speculator
        speculator.clock = lambda: self.now
        self._charge(llm._loop.runner, cost)
        if speculator.drafter:
            speculator.drafter.price = 0.3
            self._charge(speculator.drafter.runner, lambda tokens: price * tokens**0.7)

    def _charge(self, runner, cost):
        step, noise = runner.step, self._random

        def charged(rows):
            self.work += (work := cost(sum(len(row.tokens) for row in rows)))
            if noise.random() < 0.02:
                self._pace = noise.uniform(0.05, 0.2)
            stall = 10 if noise.random() < 0.02 else 1
            self.now += work * self._pace * stall * noise.lognormvariate(0, 0.05)
            return step(rows)

        runner.step = charged


CURVES = {
    "flat": lambda tokens: 1 + 0.02 * (tokens - 1),
    "stairs": lambda tokens: -(-tokens // 4),
    "linear": lambda tokens: tokens,
    "only one is cheap": lambda tokens: 1 if tokens == 1 else 4 + 0.02 * tokens,
}


def speedup(llm, machine, cost, batch=1, requests=4, **settings):
    for seed in range(requests):
        llm.generate_batch([[9 + seed + i] for i in range(batch)], max_tokens=300, **settings)
    return requests * 300 * cost(batch) / machine.work


@pytest.mark.parametrize("drafter", ["ngram", "model", "self"])
@pytest.mark.parametrize("curve", ["flat", "linear"])
def test_drafts_that_never_match_cost_under_a_fiftieth(folder, cousin, drafter, curve):
    llm = LLM(folder, threads=1, speculate=cousin if drafter == "model" else drafter)
    machine = Machine(llm, CURVES[curve])
    assert speedup(llm, machine, CURVES[curve], logits_processor=unrepeating) > 0.98
    assert llm.stats().drafted_tokens > llm.stats().accepted_tokens


@pytest.mark.parametrize(
    ("curve", "price", "batch", "least"),
    [
        ("flat", 0.3, 1, 1.12),
        ("stairs", 0.3, 1, 1.12),
        ("flat", 1.5, 1, 0.98),
        ("linear", 0.3, 1, 0.98),
        ("linear", 0.3, 8, 0.98),
        ("only one is cheap", 0.3, 1, 0.98),
    ],
)
def test_it_learns_what_steps_cost(folder, curve, price, batch, least, monkeypatch):
    """So small a model agrees with its copy only half of the time."""
    monkeypatch.setattr(Lookup, "chances", lambda *_: [])
    llm = LLM(folder, threads=1, speculate="self")
    machine = Machine(llm, CURVES[curve], price)
    assert speedup(llm, machine, CURVES[curve], batch, **SAMPLED | {"temperature": 0}) > least


def test_looking_for_drafts_takes_a_small_share_of_quick_steps(folder, monkeypatch):
    llm = LLM(folder, threads=1)
    machine = Machine(llm, CURVES["flat"])

    def slowly(*_):
        machine.now, machine.work = machine.now + 0.1 * machine._pace, machine.work + 0.1
        return []

    monkeypatch.setattr(Lookup, "chances", slowly)
    assert speedup(llm, machine, CURVES["flat"], **SAMPLED) > 0.98
