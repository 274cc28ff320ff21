"""What users stored with a release opens in every later one.

Each folder of stored/ was written by the first release of a format, and is never written again.
Running this file with a new folder's name adds one.
"""

import json
import platform
import shutil
import sys
import tempfile
import zlib
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.weights import build, readers
from kvdecode.weights.formats import FOREIGN, INT4

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(STORED.glob("*/"))
PRECISIONS = ["bf16", "int8", "int4"]
CHAT = [{"role": "user", "content": "the cat sat on the mat and the dog ate a banana " * 3}]
REPLY = {"role": "assistant", "content": "the dog watched"}
NEXT = {"role": "user", "content": "and the cat"}
EXPORT = Path(__file__).parents[1] / "exports/data/genai-phi3-int4"
LONG_IDS = [3 + i * 7 % 300 for i in range(100)]
EXPORT_IDS = list(range(3, 43))
IS_ARM = platform.machine() in ("aarch64", "arm64")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_built_folder_opens_and_computes_what_it_did(release, precision, isa):
    then = json.loads((release / "expected.json").read_text())
    with LLM(release / precision, kv_dtype="fp32") as llm:
        assert llm.stats().precision == precision
        assert llm.tokenize(CHAT) == then["chat_ids"]
        logits = llm.logits(then["chat_ids"])[-1]
    if precision == "bf16":
        np.testing.assert_allclose(logits, then["transformers"], atol=1e-3)
    else:  # An activation may round the other way on another instruction set.
        np.testing.assert_allclose(logits, then[precision], atol=0.1)


@pytest.mark.parametrize("kv_dtype", ["fp32", "fp16", "int8"])
def test_a_saved_context_opens_with_its_kv_and_its_conversation(release, kv_dtype):
    then = json.loads((release / "expected.json").read_text())
    with LLM(release / "bf16", kv_dtype=kv_dtype) as llm:
        context = llm.restore(release / f"context-{kv_dtype}.safetensors")
        assert context.token_ids == then["chat_ids"]
        np.testing.assert_allclose(context.logits(), then["transformers"], atol=0.1)
        assert llm.stats().computed_tokens <= 1
        context.append([REPLY, NEXT])
        assert context.token_ids == llm.tokenize([*CHAT, REPLY, NEXT])


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize("saved", ["rewritten", "unchanged"])
def test_a_context_of_an_export_opens_on_either_runner(release, saved, rewrite):
    with LLM(release / "export", rewrite=rewrite) as llm:
        context = llm.restore(release / f"context-{saved}.safetensors")
        assert context.token_ids == EXPORT_IDS
        logits = context.logits()
        assert (llm.stats().computed_tokens <= 1) == (rewrite == (saved == "rewritten"))
        # That KV is from ORT's int4 kernels for x86. Those for Arm move a logit by up to 0.4.
        is_mixed = IS_ARM and (saved, rewrite) == ("unchanged", False)
        fresh = llm.logits(EXPORT_IDS)[-1]
        np.testing.assert_allclose(logits, fresh, atol=0.4 if is_mixed else 0.1)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/layers-*/")), ids=lambda path: path.name)
def test_other_kinds_of_layers_open_with_their_state(folder):
    then = json.loads(folder.with_suffix(".json").read_text())
    with LLM(folder) as llm:
        np.testing.assert_allclose(llm.logits(LONG_IDS)[-1], then, atol=0.02)
        computed = llm.stats().computed_tokens
        context = llm.restore(folder.with_suffix(".safetensors"))
        np.testing.assert_allclose(context.logits(), then, atol=0.02)
        assert llm.stats().computed_tokens == computed + 1


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/rotated-*/")), ids=lambda path: path.name)
@pytest.mark.parametrize("kv_dtype", ["int16", "int8"])
def test_rotated_weights_open_with_caches_of_integers(folder, kv_dtype):
    then = json.loads(folder.with_suffix(".json").read_text())
    with LLM(folder, kv_dtype=kv_dtype) as llm:
        context = llm.restore(f"{folder}-{kv_dtype}.safetensors")
        np.testing.assert_allclose(context.logits(), then, atol=0.25)
        assert llm.stats().computed_tokens == 1
        np.testing.assert_allclose(llm.logits(EXPORT_IDS)[-1], then, atol=0.25)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/foreign/")))
def test_weights_that_were_quantised_elsewhere_open_with_their_values(folder):
    weights, _ = readers.open_weights(locate(folder), "auto")
    assert digests(weights) == json.loads(folder.with_suffix(".json").read_text())
    with LLM(folder) as llm:
        assert np.isfinite(llm.logits(EXPORT_IDS)).all()


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/adapter/")))
def test_a_context_opens_with_the_adapter_that_it_was_saved_with(folder):
    with LLM(folder.with_name("bf16"), adapters={"own": folder}) as llm:
        logits = llm.restore(folder.with_suffix(".safetensors")).logits()
        assert llm.stats().computed_tokens == 1
    np.testing.assert_allclose(
        logits, json.loads(folder.with_suffix(".json").read_text()), atol=0.02
    )


def digests(weights):
    matrices = {name: shape[0] for name, shape in weights.shapes.items() if shape[1:]}
    return {
        name: zlib.crc32(weights.rows(name, 0, n).floats().tobytes())
        for name, n in matrices.items()
    }


def test_the_formats_that_are_written_today_have_a_stored_sample(tmp_path):
    def versions(folder, context):
        with safe_open(context, "numpy") as file:
            saved = file.metadata()["version"]
        return json.loads((folder / "kvdecode.json").read_text())["version"], saved

    write(tmp_path)
    today = versions(tmp_path / "bf16", tmp_path / "context-fp16.safetensors")
    assert today in [versions(old / "bf16", old / "context-fp16.safetensors") for old in RELEASES]


def write(release):
    import torch
    from checkpoints import add_tokenizer, tiny_llama

    expected = {}
    with tempfile.TemporaryDirectory() as source:
        sizes = {"hidden_size": 40, "intermediate_size": 44, "num_attention_heads": 4}
        model = tiny_llama(source, dtype=torch.bfloat16, tie_word_embeddings=True, **sizes)
        add_tokenizer(Path(source))
        for precision in PRECISIONS:
            build(locate(source), release / precision, precision)
            with LLM(release / precision, kv_dtype="fp32") as llm:
                expected["chat_ids"] = llm.tokenize(CHAT)
                expected[precision] = llm.logits(CHAT)[-1].astype(float).round(5).tolist()
    reference = model.float()(torch.tensor([expected["chat_ids"]])).logits[0, -1]
    expected["transformers"] = reference.double().numpy().round(5).tolist()
    (release / "expected.json").write_text(json.dumps(expected) + "\n")
    for kv_dtype in ("fp32", "fp16", "int8"):
        with LLM(release / "bf16", kv_dtype=kv_dtype) as llm, llm.context() as context:
            context.append(CHAT)
            context.save(release / f"context-{kv_dtype}.safetensors")
    write_export(release)
    write_other_layers(release)
    write_rotated(release)
    write_foreign(release)
    write_adapter(release, model)


def write_adapter(release, model):
    from request_adapters import KINDS, tune

    folder = release / "adapter"
    logits = tune(model, folder, **KINDS["dora"]).logits(EXPORT_IDS)[-1]
    (folder / "README.md").unlink()
    folder.with_suffix(".json").write_text(json.dumps(logits.astype(float).round(5).tolist()))
    with LLM(release / "bf16", adapters={"own": folder}) as llm:
        context = llm.context(adapter="own")
        context.append(EXPORT_IDS)
        context.save(folder.with_suffix(".safetensors"))


def write_foreign(release):
    from checkpoints import tiny_llama
    from quantised_rows import RandomlyQuantised, build_quantised

    formats = cycle([replace(INT4, ordered=True), *sorted(FOREIGN, key=repr)])
    format_of = cache(lambda _name: next(formats))
    with tempfile.TemporaryDirectory() as source:
        tiny_llama(
            source,
            hidden_size=40,
            intermediate_size=288,
            num_attention_heads=4,
            num_hidden_layers=3,
        )
        build_quantised(source, release / "foreign", format_of)
        given = RandomlyQuantised(
            readers.open_weights(locate(source), "auto")[0], format_of, "auto"
        )
        (release / "foreign.json").write_text(json.dumps(digests(given)))


def write_rotated(release):
    from checkpoints import tiny_llama

    folder = release / "rotated-int6"  # which has int8 matrices too
    with tempfile.TemporaryDirectory() as source:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        sizes |= {"head_dim": 64, "num_key_value_heads": 1}
        model = tiny_llama(source, tie_word_embeddings=True, attention_bias=True, **sizes)
        model.model.layers[0].self_attn.q_proj.bias.data[::32] = 4
        model.save_pretrained(source)
        build(locate(source), folder, "int6")
    for kv_dtype in ("int8", "int16"):
        with LLM(folder, kv_dtype=kv_dtype) as llm, llm.context() as context:
            context.append(EXPORT_IDS)
            context.save(f"{folder}-{kv_dtype}.safetensors")
            logits = context.logits().astype(float).round(5).tolist()
    folder.with_suffix(".json").write_text(json.dumps(logits))


def write_other_layers(release):
    import torch
    from checkpoints import tiny, tiny_mxfp4

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"tie_word_embeddings": True, "max_position_embeddings": 4096, "dtype": torch.bfloat16}
    for name in ("gemma4_text", "granitemoehybrid", "lfm2_moe", "qwen3_next", "mxfp4"):
        make = tiny_mxfp4 if name == "mxfp4" else partial(tiny, name)
        folder = release / f"layers-{name}"
        with tempfile.TemporaryDirectory() as source:
            model = make(Path(source), **sizes).float()
            build(locate(source), folder, "auto")
        logits = model(torch.tensor([LONG_IDS]), use_cache=False).logits[0, -1]
        folder.with_suffix(".json").write_text(
            json.dumps(logits.double().numpy().round(5).tolist())
        )
        with LLM(folder) as llm, llm.context() as context:
            context.append(LONG_IDS)
            context.save(folder.with_suffix(".safetensors"))


def write_export(release):
    shutil.copytree(EXPORT, release / "export", ignore=shutil.ignore_patterns("expected.json"))
    for name, rewrite in (("rewritten", True), ("unchanged", False)):
        with LLM(release / "export", rewrite=rewrite) as llm, llm.context() as context:
            context.append(EXPORT_IDS)
            context.save(release / f"context-{name}.safetensors")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    (STORED / sys.argv[1]).mkdir(parents=True)
    write(STORED / sys.argv[1])
