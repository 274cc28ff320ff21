"""The model's own int4 copy: where it comes from, and that it leaves no trace in the KV."""

import shutil
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from checkpoints import tiny_llama
from drafting import eager
from small_engines import SAMPLED, assert_idle, cold, ids, small

from kvdecode import LLM, ModelError, runtime
from kvdecode.engine import calls
from kvdecode.engine.acceptance import certainty
from kvdecode.engine.ngram_lookup import Lookup
from kvdecode.files import cache, locate
from kvdecode.graphs import cpu, low_bit_copy, prepare
from kvdecode.weights import build

EXPORTS = Path(__file__).parents[1] / "exports" / "data"
SETTINGS = SAMPLED | {"temperature": 0, "max_tokens": 60, "logprobs": 1}


@pytest.fixture(autouse=True)
def no_lookup(monkeypatch):
    monkeypatch.setattr(Lookup, "chances", lambda *_: [])


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty one, and tiny models count as large."""
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(low_bit_copy, "_LEAST_BYTES", 0)
    monkeypatch.setattr(low_bit_copy, "_SPARE_DISK", 0)
    return tmp_path / "cache"


def kinds():
    return sorted(entry.kind for entry in cache.entries())


@pytest.mark.parametrize("options", [{}, {"precision": "int8", "kv_dtype": "int8"}])
def test_the_copy_has_no_cache_and_reads_no_prompt(folder, options, monkeypatch):
    plain = LLM(folder, threads=1, speculate=None, **options)
    llm, fed = eager(LLM(folder, threads=1, speculate="self", **options)), []
    copy = llm._loop.speculator.drafter.runner
    step = copy.step
    monkeypatch.setattr(copy, "step", lambda rows: fed.extend(rows) or step(rows))
    assert (
        llm.generate(ids(90), **SETTINGS).logprobs == plain.generate(ids(90), **SETTINGS).logprobs
    )
    assert llm.stats().accepted_tokens > 15
    assert (copy.precision, copy.kv_bytes) == ("int4", 0)
    assert np.shares_memory(copy.native.page(0, 0), llm._loop.runner.native.page(0, 0))
    assert {len(row.tokens) for row in fed} == {1}
    assert min(row.position for row in fed) == 90


@pytest.mark.parametrize("kind", ["folder", "recurrent", "windowed"])
def test_a_copy_that_loses_nothing_is_always_right(request, kind, monkeypatch):
    """So it finds each kind of state where the model left it, and where it left its own."""
    model = request.getfixturevalue(kind)
    monkeypatch.setattr(low_bit_copy.LowBitCopy, "make", lambda copy: prepare(copy._source, "auto"))
    llm = eager(LLM(model, threads=1, speculate="self"))
    llm.generate_batch([ids(40), ids(70, 1)], max_tokens=100, **SAMPLED)
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 150
    assert_idle(llm)


def test_forks_and_prefixes_keep_their_bits(folder):
    llm, alone = small(folder, 12, speculate="self"), cold(folder)
    with llm.context() as context:
        context.append(ids(63))
        with context.fork() as fork:
            fork.generate(**SETTINGS)
            fork.rewind(40)
            fork.generate(**SETTINGS)
            assert (fork.logits() == alone.logits(fork.token_ids)[-1]).all()
            tokens = fork.token_ids
        assert (context.logits() == alone.logits(ids(63))[-1]).all()
    again = llm.generate(tokens, **SETTINGS)
    assert again.cached_tokens >= 64
    assert again.logprobs == alone.generate(tokens, **SETTINGS).logprobs
    assert_idle(llm)


@pytest.mark.parametrize("fault", ["nan", "error", "interrupt"])
def test_what_a_failing_copy_has_written_is_never_read(folder, fault, monkeypatch):
    llm = small(folder, 8, speculate="self")
    copy = llm._loop.speculator.drafter.runner
    step, count = copy.step, 0

    def spoil(rows):
        nonlocal count
        tokens, (row,), count = step(rows), rows, count + 1
        if count != 3:
            return tokens
        for layer in range(copy.native.caches):
            page = copy.native.page(layer, row.pages[row.position // 32])
            for _, cells in copy._views(layer, page):
                cells[row.position % 32] = np.nan
        if fault == "nan":
            return [runtime.UNSOUND]
        raise KeyboardInterrupt if fault == "interrupt" else ModelError("overwritten")

    monkeypatch.setattr(copy, "step", spoil)
    request, deltas = llm.engine.submit(ids(20), **SETTINGS), []
    while llm.engine.pending:
        try:
            deltas += llm.engine.step()
        except KeyboardInterrupt:
            assert llm.stats().pages_used
    assert count >= 3
    assert deltas[-1].request_id == request
    assert deltas[-1].completion.logprobs == cold(folder).generate(ids(20), **SETTINGS).logprobs
    assert_idle(llm)


def test_certainty_is_the_margin_under_the_requests_settings(folder):
    def of(logits, **settings):
        prompts, logits = cold(folder)._prompts, np.array(logits, np.float32)
        task = calls.request(prompts, [3], None, settings, deque(), streaming=False)
        before, sampler = logits.copy(), task.copy_sampler()
        found = certainty(sampler, logits, sampler.draw(logits))
        assert (logits == before).all()
        return found

    assert [of([0, lead, -1]) for lead in (0.1, 0.2, 1.2, 9)] == [0, 1, 4, 7]
    assert of([0, 0.1, -1], logit_bias={0: -50, 2: -50}) == 7


def test_a_built_folder_of_floats_has_the_same_copy(folder, tmp_path):
    build(locate(folder), tmp_path / "built", "auto")
    llms = [eager(LLM(at, threads=1, speculate="self")) for at in (folder, tmp_path / "built")]
    logits = []
    for llm in llms:
        copy = llm._loop.speculator.drafter.runner
        copy.step([runtime.Row([5, 6, 7], 0, [0], 1)])
        logits.append(copy.logits[0])
    assert (logits[0] == logits[1]).all()


def test_self_says_why_there_is_no_copy(folder, tmp_path):
    build(locate(folder), tmp_path / "built", "int8")
    for model, options, reason in [
        (folder, {"precision": "int4"}, "no wider"),
        (tmp_path / "built", {}, "already quantised"),
        (EXPORTS / "genai-phi3-int4", {"rewrite": False}, "ONNX export"),
    ]:
        with pytest.raises(ModelError, match=f'speculate="self".*{reason}'):
            LLM(model, speculate="self", **options)


def test_the_first_load_makes_the_copy_meanwhile(folder, own_cache, capfd, monkeypatch):
    both, write = threading.Barrier(2, timeout=600), cpu.write

    def at_once(*arguments, **options):
        both.wait()
        write(*arguments, **options)

    monkeypatch.setattr(cpu, "write", at_once)
    llm = eager(LLM(folder, threads=1))
    assert kinds() == ["auto", "int4 copy"]
    assert not [thread for thread in threading.enumerate() if "copy" in thread.name]
    assert not [*own_cache.glob(".*")]
    assert capfd.readouterr() == ("", "")

    llm.generate_batch([ids(5, seed) for seed in range(4)], **SETTINGS)
    assert llm.stats().drafted_tokens == 0
    expected = LLM(folder, speculate=None).generate(ids(9), **SETTINGS)
    assert llm.generate(ids(9), **SETTINGS).logprobs == expected.logprobs
    assert llm.stats().drafted_tokens > 0


def test_a_later_load_makes_a_copy_that_is_missing(folder, own_cache):
    LLM(folder, speculate="ngram")
    assert kinds() == ["auto"]
    assert LLM(folder)._loop.speculator.drafter is not None
    assert kinds() == ["auto", "int4 copy"]


def test_an_interrupted_load_stops_the_copy(folder, own_cache, monkeypatch):
    started, write = threading.Event(), cpu.write

    def interrupted(weights, entry, **options):
        if weights.precision != "int4":
            assert started.wait(600)
            raise KeyboardInterrupt
        started.set()
        while True:
            write(weights, entry)

    monkeypatch.setattr(cpu, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        LLM(folder)
    assert kinds() == []
    assert not [*own_cache.glob(".*")]


@pytest.mark.parametrize("lack", ["disk", "memory", "width", "size"])
def test_auto_does_without(folder, own_cache, lack, monkeypatch):
    if lack == "disk":
        monkeypatch.setattr(low_bit_copy, "_SPARE_DISK", shutil.disk_usage(folder).total)
    elif lack == "memory":
        monkeypatch.setattr(low_bit_copy, "_MEMORY_SHARE", 1e-9)
    elif lack == "size":
        monkeypatch.setattr(low_bit_copy, "_LEAST_BYTES", 1 << 29)
    llm = LLM(folder, threads=1, precision="int8" if lack == "width" else "auto")
    assert len(llm.generate(ids(9), **SETTINGS).token_ids) == 60
    assert "int4 copy" not in kinds()


def test_weights_that_int4_cannot_hold_are_tried_once(tmp_path, own_cache, monkeypatch):
    model = tiny_llama(tmp_path / "model")
    model.model.layers[0].mlp.up_proj.weight[0, 0] = 1e7
    model.save_pretrained(tmp_path / "model")
    for _ in range(2):
        assert LLM(tmp_path / "model", threads=1)._loop.speculator.drafter is None
        monkeypatch.setattr(cpu, "write", None)
    assert kinds() == ["auto"]
    assert not [*own_cache.glob(".*")]
