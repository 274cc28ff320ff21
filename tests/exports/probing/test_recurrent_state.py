"""Exports with state of a fixed size, each checked against the model that it came from."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import add_tokenizer
from recurrent_exports import VOCAB, WINDOW, Hybrid, export

from kvdecode import LLM, ModelError, SamplingParams, runtime
from kvdecode.loading import load

GREEDY = {"ignore_eos": True, "temperature": 0}
PURE = Hybrid(layers=("mamba",) * 3, positions=None, mask=None)
RWKV = replace(PURE, layers=("rwkv",) * 3, fixed_tokens=1)

# Each has the form, and whether several tokens can start, can follow a past, and it batches.
FORMS = {
    "hybrid": (Hybrid(), "yyy"),
    "three positions": (Hybrid(positions="axes"), "yyy"),
    "inverted mask": (Hybrid(mask="inverted"), "yyy"),
    "no mask": (Hybrid(mask=None), "yyn"),
    "fp16 state": (Hybrid(state_dtype=torch.float16), "yyy"),
    "stacked": (Hybrid(stacked=True), "yyy"),
    "open sizes": (Hybrid(open_taps=True), "yyy"),
    "beside a fixed cache": (Hybrid(static=True, mask=None), "yyy"),
    "no attention": (PURE, "yyy"),
    "no attention, a mask": (replace(PURE, mask="total"), "yyy"),
    "no attention, a mask of new tokens": (replace(PURE, mask="new"), "yyy"),
    "long convolution": (replace(PURE, layers=("conv",) * 2, taps=9), "yyy"),
    "one token, states alike": (RWKV, "nny"),
    "prompts forget the past": (Hybrid(fault="forgets"), "yny"),
}
CASES = [(name, names) for name in FORMS for names in ("transformers.js", "opaque")]
CASES += [("hybrid", "optimum"), ("hybrid", "hidden"), ("one token, states alike", "misleading")]


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, count).tolist()


def assert_close(got, expected, tolerance=3e-4):
    np.testing.assert_allclose(got, expected, atol=tolerance, rtol=0)


def assert_greedy(model, prompt, reply, tolerance=3e-4):
    rows = model.reference(prompt + reply)[len(prompt) - 1 : -1]
    assert_close(rows[range(len(reply)), reply], rows.max(-1), tolerance)


def assert_runs_as(model, llm, tolerance=3e-4):
    prompts = [ids(count, seed=count) for count in (9, 1, 70, 2)]
    params = [SamplingParams(max_tokens=count, **GREEDY) for count in (8, 8, 5, 2)]
    for prompt, done in zip(prompts, llm.generate_batch(prompts, params), strict=True):
        assert_greedy(model, prompt, done.token_ids, tolerance)
    assert_close(llm.logits(ids(140)), model.reference(ids(140)), tolerance)
    with llm.context() as context:
        for turn in (ids(7, seed=1), ids(2, seed=2), ids(30, seed=3), ids(3, seed=4)):
            context.append(turn)
            assert_close(context.logits(), model.reference(context.token_ids)[-1], tolerance)


def signature_of(path):
    return load(path, runtime.Options(threads=1)).signature


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(("name", "names"), CASES)
def test_form_gives_the_models_results(name, names, path):
    form, abilities = FORMS[name]
    model = export(replace(form, names=names), path)
    found = signature_of(path)
    can = found.starts_with_many, found.continues_with_many, found.batches
    assert "".join("ny"[each] for each in can) == abilities
    assert len(found.caches) == 2 * form.layers.count("attention")
    assert (found.max_length, found.longest_run) == (WINDOW if form.static else 4096, 0)
    with LLM(path, threads=1) as llm:
        assert_runs_as(model, llm, 2e-2 if "fp16" in name else 3e-4)


def test_a_scan_that_was_unrolled_is_fed_short_runs(path, monkeypatch):
    monkeypatch.setattr(runtime.dense, "_RESULT_BYTES", 100 * 4 * VOCAB)  # as for a real vocabulary
    model = export(Hybrid(fault="unrolled"), path)
    assert signature_of(path).longest_run == 32
    with LLM(path, threads=1) as llm:
        assert_runs_as(model, llm)


def test_a_graph_whose_prompts_leave_a_stale_state_is_fed_one_by_one(path):
    model = export(Hybrid(fault="stale"), path)
    assert not signature_of(path).starts_with_many
    with LLM(path, threads=1) as llm:
        assert_runs_as(model, llm)


def test_states_that_nothing_tells_apart_are_refused(path):
    model = export(replace(RWKV, fault="alike"), path)
    with LLM(path, threads=1) as llm:
        assert_close(llm.logits(ids(9)), model.reference(ids(9)))
    export(replace(RWKV, fault="alike", names="opaque"), path)
    with pytest.raises(ModelError, match="tells which output continues which state"):
        LLM(path, threads=1)


def test_padding_that_would_reach_the_state_is_refused(path):
    export(replace(PURE, fixed_tokens=4), path)
    with pytest.raises(ModelError, match="padding reaches its state"):
        LLM(path, threads=1)


@pytest.mark.parametrize(
    "form", [Hybrid(), PURE, Hybrid(names="opaque")], ids=["hybrid", "pure", "opaque"]
)
def test_two_files(form, tmp_path):
    export(form, tmp_path / "decoder_model.onnx", starts=True)
    model = export(form, tmp_path / "decoder_with_past_model.onnx")
    with LLM(tmp_path, threads=1) as llm:
        assert_runs_as(model, llm)


@pytest.fixture(scope="module", params=["hybrid", "no attention", "prompts forget the past"])
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    return folder, export(FORMS[request.param][0], folder / "model.onnx")


def test_a_second_turn_reuses_the_first_with_or_without_its_reply(exported):
    folder, model = exported
    with LLM(folder, threads=1) as llm:
        allocations = llm.stats().kv_allocations
        reply = llm.generate(ids(120), max_tokens=50, **GREEDY).token_ids
        for prompt, reused in [(ids(120) + reply, 160), (ids(120)[:-6], 96)]:
            done = llm.generate(prompt + ids(9, 1), max_tokens=4, **GREEDY)
            assert done.cached_tokens == reused
            assert_greedy(model, prompt + ids(9, 1), done.token_ids)
        assert llm.stats().kv_allocations == allocations


def test_a_restored_context_goes_on_from_its_state(exported, tmp_path):
    folder, model = exported
    with LLM(folder, threads=1) as llm, llm.context() as context:
        context.append(ids(100))
        context.save(tmp_path / "saved")
    with LLM(folder, threads=1) as llm, llm.restore(tmp_path / "saved") as context:
        assert_close(context.logits(), model.reference(ids(100))[-1])
        assert llm.stats().computed_tokens == 1


@pytest.mark.parametrize("seed", range(3))
def test_random_use(exported, seed, tmp_path):
    (folder, model), choose = exported, random.Random(seed)
    with LLM(folder, threads=1, max_length=256, kv_memory="400KiB", max_batch=3) as llm:
        contexts = [llm.context()]
        contexts[0].append(ids(40))
        for _ in range(40):
            context = choose.choice(contexts)
            before = context.token_ids
            match choose.randrange(6) if len(before) < 180 else 0:
                case 0:
                    context.rewind(choose.randint(1, len(before)))
                case 1:
                    context.append(ids(choose.choice([1, 2, 31, 64]), choose.randrange(2)))
                case 2:
                    done = context.generate(max_tokens=choose.randint(1, 35), **GREEDY)
                    assert_greedy(model, before, done.token_ids)
                case 3:
                    contexts.append(context := context.fork())
                case 4:
                    context.save(tmp_path / "saved")
                    contexts.append(context := llm.restore(tmp_path / "saved"))
                case 5:
                    prompts = [before[:cut] + ids(2, cut) for cut in (0, 33, 70, 200)]
                    batch = llm.generate_batch(prompts, max_tokens=5, **GREEDY)
                    for prompt, done in zip(prompts, batch, strict=True):
                        assert_greedy(model, prompt, done.token_ids)
            assert_close(context.logits(), model.reference(context.token_ids)[-1])


@pytest.mark.parametrize("form", [Hybrid(), PURE], ids=["hybrid", "no attention"])
def test_drafts_change_no_token(form, path):
    export(form, path)
    params = {"temperature": 1.1, "seed": 5, "logit_bias": {7: 60, 8: 59}, "max_tokens": 150}
    with LLM(path, threads=1) as plain, LLM(path, threads=1, speculate="ngram") as llm:
        expected = plain.generate(ids(20), **params).token_ids
        assert llm.generate(ids(20), **params).token_ids == expected
        assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


def test_a_grammar(path):
    export(Hybrid(), path)
    add_tokenizer(path.parent)
    with LLM(path, threads=1) as llm:
        done = llm.generate_batch(["a", "b c"], regex="[0-9]{3}-[a-c]{2}", max_tokens=20)
    assert all(re.fullmatch("[0-9]{3}-[a-c]{2}", each.text) for each in done)


def test_dynamic_int8_is_not_taken_for_a_fault(path):
    from onnxruntime.quantization import quantize_dynamic

    model = export(Hybrid(names="opaque"), path)
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    with LLM(path, threads=1) as llm, llm.context() as context:
        for token in ids(20):
            context.append([token])
        expected = model.reference(ids(20))[-1]
        assert np.std(context.logits() - expected) < 0.2 * np.std(expected)


def test_inspect_shows_the_state(path, capsys):
    from kvdecode.cli.inspect import inspect
    from kvdecode.cli.options import ModelOptions

    export(Hybrid(), path)
    inspect(str(path), options=ModelOptions())
    text = capsys.readouterr().out
    assert "past_conv.0 -> present_conv.0: float32 [batch, 24, 3], and 3 more like it" in text
    inspect(str(path), options=ModelOptions(), as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert facts["state_bytes_per_slot"] == 4 * (4 * 24 * 3 + 2 * 2 * 12 * 12)
    assert f"{facts['slots']} of " in text
