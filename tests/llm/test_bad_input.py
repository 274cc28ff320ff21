"""Limits, and what a caller sees when a prompt, an argument or a model is wrong."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import MAX_LENGTH, VOCAB_SIZE, tiny_gpt2, tiny_llama
from references import PRECISIONS, logits_of, tokens

from kvdecode import LLM, ContextOverflowError, DeviceError, ModelError, NumericsError, RequestError
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.runtime import has_fast_words

PAGE_BYTES = 2 * 2 * 2 * 32 * 16 * 4  # layers, KV heads, keys and values, tokens, width, fp32


@pytest.mark.parametrize(
    ("family", "options", "capacity"),
    [
        ("gpt2", {}, MAX_LENGTH),
        ("llama", {"max_length": 2}, 2),
        ("llama", {"max_length": 45}, 45),
        ("llama", {"kv_memory": 3 * PAGE_BYTES - 1}, 64),
    ],
)
def test_prompts_around_the_capacity(request, family, options, capacity):
    folder, model = request.getfixturevalue(family)
    llm, ids = LLM(folder, **options), tokens(capacity + 1)
    assert llm.stats().max_length == capacity
    expected = logits_of(model, ids[:-1])

    for call, length in [
        (llm.generate, capacity),
        *((call, capacity + 1) for call in (llm.generate, llm.stream, llm.logits, llm.score)),
    ]:
        with pytest.raises(ContextOverflowError, match=rf"\b{length}\b.*\b{capacity}\b"):
            call(ids[:length])
    last = llm.generate(ids[:-2], max_tokens=100, ignore_eos=True)
    assert (last.finish_reason, last.token_ids) == ("length", [expected[-2].argmax()])
    np.testing.assert_allclose(llm.logits(ids[:-1]), expected, atol=2e-4)
    assert len(llm.generate(ids[:1], ignore_eos=True).token_ids) == capacity - 1


def test_an_empty_prompt_starts_from_bos(llama):
    llm = LLM(llama[0])
    completion = llm.generate([], max_tokens=5)
    assert completion.prompt_tokens == 1
    assert completion.token_ids == llm.generate([1], max_tokens=5).token_ids
    np.testing.assert_array_equal(llm.logits([]), llm.logits([1]))


def test_an_empty_prompt_without_bos_is_an_error(tmp_path):
    tiny_llama(tmp_path, bos_token_id=None)
    with pytest.raises(RequestError, match=r"empty.*BOS"):
        LLM(tmp_path).generate([])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([5, VOCAB_SIZE], "311.*311"),
        ([-1], "-1"),
        ([2**70], str(2**70)),
        ([1.0], "not a token id"),
        ([True], "not a token id"),
        ([[1, 2]], "not a token id"),
        (None, "not NoneType"),
        (b"ab", "not bytes"),
        ("text", "no tokenizer"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(llama, prompt, message):
    llm = LLM(llama[0])
    calls = llm.generate, llm.stream, llm.logits, llm.score, lambda p: llm.generate_batch([[5], p])
    for call in calls:
        with pytest.raises(RequestError, match=message):
            call(prompt)
    assert (llm.stats().steps, llm.stats().waiting) == (0, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("precision", value) for value in ("int3", None, ["int8"])),
        *(("max_length", value) for value in (0, MAX_LENGTH + 1, 64.0, "64")),
        *(("max_batch", value) for value in (0, True, 10**9)),
        *(("threads", value) for value in (0, -1, 10**6)),
        *(("kv_memory", value) for value in (0, -1, 100, 1.5, True, "lots", "999999TiB")),
        *(("kv_dtype", value) for value in ("fp8", None)),
        ("prefix_cache", "no"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(llama, name, value):
    with pytest.raises(RequestError, match=name):
        LLM(llama[0], **{name: value})


def test_an_unknown_device_is_a_device_error(llama):
    with pytest.raises(DeviceError, match="abacus"):
        LLM(llama[0], device="abacus")


@pytest.mark.parametrize(
    ("size", "pages"), [("64KiB", 4), ("0.25 mib", 16), ("64kB", 3), (np.int64(32768), 2)]
)
def test_kv_memory_takes_sizes(llama, size, pages):
    assert LLM(llama[0], kv_memory=size).stats().kv_bytes == pages * PAGE_BYTES


def test_cutting_a_chosen_length_warns(llama):
    with pytest.warns(UserWarning, match="from 200 to"):
        assert LLM(llama[0], max_length=200, kv_memory=PAGE_BYTES).stats().max_length == 32


def test_a_missing_model_says_what_to_give(tmp_path):
    for model in (tmp_path / "absent", tmp_path, None):
        with pytest.raises(ModelError, match="Give "):
            LLM(model)


def test_an_unknown_architecture_names_the_known_ones(llama, tmp_path):
    path = shutil.copytree(llama[0], tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "abacus"}))
    with pytest.raises(ModelError, match=r"abacus.*llama"):
        LLM(path.parent)


@pytest.mark.parametrize(
    ("make", "config", "key"),
    [
        (tiny_llama, {"head_dim": 514}, "head_dim"),
        (tiny_gpt2, {"n_embd": 513, "n_head": 1, "n_layer": 1, "n_inner": 8}, "n_head"),
    ],
)
def test_heads_too_wide_for_the_kernels_are_refused_before_building(tmp_path, make, config, key):
    make(tmp_path, **config)
    with pytest.raises(ModelError, match=rf"config\.json.*{key}.*512"):
        LLM(tmp_path)


def assert_unsound(llm, message):
    for call in (llm.generate, llm.logits, llm.score, lambda ids: list(llm.stream(ids))):
        with pytest.raises(NumericsError, match=message):
            call(tokens(40))
    assert llm.stats().pages_used == 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_that_turn_to_nan_on_disk_are_a_numerics_error(tmp_path, isa, precision):
    tiny_llama(tmp_path)
    path = prepare(locate(tmp_path), precision, fast_words=has_fast_words()) / "weights.bin"
    data = np.fromfile(path, np.uint8)
    data[len(data) // 2 :][:8192] = 0xFF
    data.tofile(path)
    assert_unsound(LLM(tmp_path, precision=precision), "NaN")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_flat_logits_are_a_numerics_error(tmp_path, precision):
    model = tiny_llama(tmp_path)
    model.lm_head.weight.zero_()
    model.save_pretrained(tmp_path)
    assert_unsound(LLM(tmp_path, precision=precision), "all the same")


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A model whose last token, and no other, has values too large for an fp16 cache."""
    folder = tmp_path_factory.mktemp("overflowing")
    model = tiny_llama(folder)
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[-1, 0] = 1
    model.model.layers[0].self_attn.v_proj.weight[:, 0] = 1e6
    model.save_pretrained(folder)
    return folder


def test_an_overflow_names_its_cache_and_spares_the_batch(overflowing):
    good, bad = tokens(20), [5, VOCAB_SIZE - 1, 6]
    llm = LLM(overflowing, kv_dtype="fp16")
    failed, finished = llm.generate_batch([bad, good], max_tokens=5)
    assert (failed.finish_reason, type(failed.error)) == ("error", NumericsError)
    assert "value.0" in str(failed.error)
    assert finished.token_ids == llm.generate(good, max_tokens=5).token_ids
    assert LLM(overflowing, kv_dtype="fp32").generate(bad, max_tokens=5).error is None


@pytest.mark.parametrize("chunk", [40, 41, 43])
def test_an_overflow_does_not_spoil_the_cached_prefix_before_it(overflowing, isa, chunk):
    prefix = tokens(32)
    llm = LLM(overflowing, kv_dtype="fp16", threads=1)
    llm._loop.scheduler.limits.step_tokens = chunk
    with pytest.raises(NumericsError):
        llm.generate([*prefix, VOCAB_SIZE - 1, *tokens(40)], max_tokens=1)
    assert llm.generate([*prefix, 5], max_tokens=1, ignore_eos=True).finish_reason == "length"
