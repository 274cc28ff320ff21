"""One batch mixes adapters over one base, and nothing of one reaches another."""

import asyncio
import json
import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from checkpoints import add_tokenizer, tiny, tiny_llama
from fastapi.testclient import TestClient
from quantised_rows import mixed_llama
from request_adapters import KINDS, Tuned, folders, tune, tune_each
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from kvdecode import LLM, AsyncLLM, ModelError, RequestError, SamplingParams, cli
from kvdecode.files import locate
from kvdecode.gguf_files import find_model
from kvdecode.runtime import Row
from kvdecode.server import create_app
from kvdecode.weights import build, readers

IDS = np.random.default_rng(0).integers(3, 300, 110).tolist()
NAMES = [None, *KINDS]
SHORT = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    model = tiny_llama(folder, attention_bias=True, mlp_bias=True)
    add_tokenizer(folder)
    return Tuned(folder, model)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    return tune_each(base.model, tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def llm(base, tuned):
    with LLM(base.folder, adapters=folders(tuned), device="cpu") as llm:
        yield llm


def error(got, expected):
    return np.sqrt(np.square(got - expected).mean()) / expected.std()


def test_each_gives_the_logits_of_peft(llm, tuned, isa):
    for name, each in tuned.items():
        expected = each.logits(IDS)
        assert error(llm.logits(IDS, adapter=name), expected) < 3e-4
        assert name is None or error(tuned[None].logits(IDS), expected) > 0.2
        scores = expected - np.logaddexp.reduce(expected, axis=1, keepdims=True)
        wanted = scores[np.arange(len(IDS) - 1), IDS[1:]]
        np.testing.assert_allclose(llm.score(IDS, adapter=name), wanted, atol=5e-3)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc", "wte", "wpe"]),
        ("gpt_neox", "all-linear"),
        ("phi3", "all-linear"),
        ("gemma2", ["q_proj", "o_proj", "down_proj", "lm_head"]),
        ("lfm2", "all-linear"),
        ("qwen3_5_text", "all-linear"),
        ("qwen3_moe", ["q_proj", "o_proj"]),
    ],
)
def test_other_families(family, targets, tmp_path):
    model = tiny(family, tmp_path / "base")
    own = tune(model, tmp_path / "own", r=5, target_modules=targets, use_dora=True)
    with LLM(tmp_path / "base", adapters={"own": own.folder}, device="cpu") as llm:
        assert error(llm.logits(IDS, adapter="own"), own.logits(IDS)) < 1e-3
        assert error(llm.logits(IDS), own.logits(IDS)) > 0.05


def in_transformers(source):
    """A quantised model's values, as floats."""
    _, config, architecture = readers.read_description(source)
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    config = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    weights, _ = readers.open_weights(source, "auto")
    for name, (rows, *more) in weights.shapes.items():
        values = weights.rows(name, 0, rows).floats() if more else weights.vector(name)
        model.get_parameter(architecture.locations[name].names[0]).data = torch.tensor(values)
    return model.eval()


@pytest.mark.parametrize("stored", [None, "converted/llama.gguf", "quantised/gptq-4"])
def test_a_base_in_a_foreign_format(stored, tmp_path):
    folder = Path(__file__).parents[1] / "weights" / stored if stored else mixed_llama(tmp_path)[0]
    model = in_transformers(find_model(folder)[0])
    ids = [token % model.config.vocab_size for token in IDS[:30]]
    own = tune(model, tmp_path / "own", r=8, target_modules="all-linear", use_dora=True)
    with LLM(folder, adapters={"own": own.folder}, device="cpu") as llm:
        rounding = max(error(llm.logits(ids), Tuned(folder, model).logits(ids)), 1e-3)
        assert error(llm.logits(ids, adapter="own"), own.logits(ids)) < 2 * rounding
        assert error(llm.logits(ids), own.logits(ids)) > 5 * rounding


def test_no_weights_are_built_again(base, tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    build(locate(base.folder), tmp_path / "built", "int8")

    def packed():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/weights.bin")}

    with LLM(tmp_path / "built", device="cpu") as llm:
        plain, before = llm.logits(IDS), packed()
    with LLM(tmp_path / "built", adapters=folders(tuned), device="cpu") as llm:
        np.testing.assert_array_equal(llm.logits(IDS), plain)
        for name, each in tuned.items():
            assert error(llm.logits(IDS, adapter=name), each.logits(IDS)) < 0.06
    assert packed() == before and len(before) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
def test_each_row_has_the_bits_that_it_has_alone(base, tuned, precision):
    prompts = [IDS[i : i + length] for i, length in enumerate([1, 2, 97, 5, 40, 3, 3, 17] * 3)]
    names = zip(prompts, cycle([*NAMES, "all"]), strict=False)
    params = [SamplingParams(adapter=name, logprobs=3, **SHORT) for _, name in names]
    settings = {"precision": precision, "device": "cpu", "adapters": folders(tuned)}
    with LLM(base.folder, threads=1, speculate=None, prefix_cache=False, **settings) as llm:
        llm._loop.runner.limits.step_tokens = 7
        alone = [llm.generate(*request).logprobs for request in zip(prompts, params, strict=True)]
    with LLM(base.folder, threads=3, speculate="ngram", **settings) as llm:
        assert [each.logprobs for each in llm.generate_batch(prompts, params)] == alone
        assert llm.generate(prompts[2], params[2]).logprobs == alone[2]


def test_the_int4_copy_drafts_with_the_adapter(base, tuned, llm, monkeypatch):
    with LLM(base.folder, adapters=folders(tuned), speculate="self", device="cpu") as drafted:
        runner, rows = drafted._loop.speculator.drafter.runner, []
        step = runner.step
        monkeypatch.setattr(runner, "step", lambda given: rows.extend(given) or step(given))
        settings = {"adapter": "dora", "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
        assert drafted.generate(IDS, **settings).logprobs == llm.generate(IDS, **settings).logprobs
        assert {row.adapter for row in rows} == {3}
        step([Row(IDS[:20], 0, [0], 20, adapter=3)])
        assert error(runner.logits[:20], tuned["dora"].logits(IDS[:20])) < 0.5
        assert error(runner.logits[:20], tuned[None].logits(IDS[:20])) > 0.5


def test_a_draft_model_needs_no_adapter(base, tuned, llm):
    with LLM(base.folder, adapters=folders(tuned), speculate=base.folder, device="cpu") as drafted:
        got, expected = (each.generate(IDS, adapter="all", **SHORT) for each in (drafted, llm))
    assert got.token_ids == expected.token_ids


def test_the_prefix_cache_goes_by_content(base, tuned, tmp_path):
    copy = shutil.copytree(tuned["all"].folder, tmp_path / "copy")
    with LLM(base.folder, adapters=folders(tuned) | {"copy": copy}, device="cpu") as llm:
        for cached in (0, 96):
            for name in NAMES:
                assert llm.generate(IDS, adapter=name, max_tokens=1).cached_tokens == cached
        assert llm.generate(IDS, adapter="copy", max_tokens=1).cached_tokens == len(IDS) - 1


def test_a_context_keeps_its_adapter(base, tuned, llm, tmp_path):
    expected, path = llm.logits(IDS, adapter="dora")[-1], tmp_path / "saved"
    context = llm.context(adapter="dora")
    np.testing.assert_array_equal(context.logits(), llm.logits([1], adapter="dora")[0])
    context.append(IDS)
    context.save(path)
    fork = context.fork()
    np.testing.assert_array_equal(fork.logits(), expected)
    assert fork.generate(**SHORT).token_ids == llm.generate(IDS, adapter="dora", **SHORT).token_ids
    with pytest.raises(RequestError, match="one adapter from its start"):
        context.generate(adapter="all")
    with pytest.raises(ModelError, match="other than 'all'"):
        llm.restore(path, adapter="all")
    with LLM(base.folder, adapters={"renamed": tuned["dora"].folder}, device="cpu") as other:
        np.testing.assert_array_equal(other.restore(path).logits(), expected)
        assert other.stats().computed_tokens == 1
    changed = tune(base.model, tmp_path / "changed", seed=1, **KINDS["dora"])
    for adapters in ({"dora": changed.folder}, None):
        with (
            LLM(base.folder, adapters=adapters) as other,
            pytest.raises(ModelError, match="adapter"),
        ):
            other.restore(path)
    llm.context().save(path)
    with pytest.raises(ModelError, match="without an adapter"):
        llm.restore(path, adapter="all")


def test_asyncio(llm):
    async def together():
        shared = AsyncLLM(llm)
        return await asyncio.gather(*(shared.generate(IDS, adapter=n, **SHORT) for n in NAMES))

    expected = [llm.generate(IDS, adapter=name, **SHORT).token_ids for name in NAMES]
    assert [each.token_ids for each in asyncio.run(together())] == expected


def test_the_server_chooses_by_model(llm):
    client, chat = TestClient(create_app(llm, name="base")), [{"role": "user", "content": "cat"}]
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["base", *KINDS]
    assert client.get("/v1/models/dora").json()["parent"] == "base"
    for name in NAMES:
        body = {"model": name or "base", "temperature": 0, "n": 2, **SHORT}
        answer = client.post("/v1/completions", json=body | {"prompt": IDS}).json()
        text = llm.generate(IDS, adapter=name, **SHORT).text
        assert [answer["model"], *(c["text"] for c in answer["choices"])] == [
            body["model"],
            text,
            text,
        ]
        answer = client.post("/v1/chat/completions", json=body | {"messages": chat}).json()
        text = llm.generate(chat, adapter=name, **SHORT).text
        assert answer["choices"][1]["message"]["content"] == text
        answer = client.post("/v1/messages", json=body | {"messages": chat, "n": 1}).json()
        assert (answer["model"], answer["content"][0]["text"]) == (body["model"], text)
    for each in (client, TestClient(create_app(llm))):
        assert each.post("/v1/completions", json={"model": "dor", "prompt": "a"}).status_code == 404
    with pytest.raises(RequestError, match="both called 'all'"):
        create_app(llm, name="all")


def test_the_commands(base, tuned, llm, tmp_path):
    def run(*words):
        return CliRunner().invoke(cli._app, [*map(str, words), "--max-tokens", "8", "--ignore-eos"])

    texts = {name: llm.generate("cat", adapter=name, **SHORT).text for name in NAMES}
    source, target, own = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tuned["all"].folder
    done = run("generate", base.folder, "cat", "--adapter", own)
    assert done.exit_code == 0 and done.stdout.strip() == texts["all"].strip()
    source.write_text('{"prompt": "cat"}\n{"prompt": "cat", "adapter": "d"}\n')
    job = "batch", base.folder, source, target, "--adapter", own, "--adapter"
    assert run(*job, f"d={tuned['dora'].folder}").exit_code == 0
    found = [json.loads(line)["text"] for line in target.read_text().splitlines()]
    assert found == [texts["all"], texts["dora"]]
    assert isinstance(run(*job, f"d={tuned['uneven'].folder}").exception, RequestError)
    assert "Two adapters" in str(run(*job, own).exception)
    assert "NAME=PATH" in str(
        CliRunner().invoke(cli._app, ["serve", "m", "--adapter", "a"]).exception
    )


def test_bad_arguments(base, tuned, llm):
    for call in (llm.generate, llm.logits, llm.score):
        with pytest.raises(RequestError, match=r"no adapter 'other'\. This model has 'all', "):
            call(IDS, adapter="other")
    for adapters in ("path", ["path"], {"": "path"}, {None: "path"}, {"a": 3}):
        with pytest.raises(RequestError, match="adapters must map"):
            LLM(base.folder, adapters=adapters)
    with pytest.raises(ModelError, match=r"adapter_config\.json"):
        LLM(base.folder, adapters={"a": base.folder})
    with pytest.raises(ModelError, match=r"llama\.gguf is a GGUF.*adapter's folder"):
        LLM(base.folder, adapters={"a": Path(__file__).parents[1] / "weights/converted/llama.gguf"})
    with pytest.raises(ModelError, match="is an adapter too"):
        LLM(tuned["all"].folder, base=base.folder, adapters={"a": tuned["dora"].folder})


def test_what_cannot_be_served_per_request_is_refused(base, tuned, tmp_path):
    def refused(folder, cause):
        with pytest.raises(ModelError, match=rf"{cause}.*LLM\("):
            LLM(base.folder, adapters={"own": folder})

    saved = tune(base.model, tmp_path / "a", target_modules=["q_proj"], modules_to_save=["lm_head"])
    refused(saved.folder, "replaces head")
    with_copies = tuned["uneven"]
    with_copies.model.save_pretrained(tmp_path / "c", save_embedding_layers=True)
    with LLM(base.folder, adapters={"own": tmp_path / "c"}, device="cpu") as llm:
        assert error(llm.logits(IDS, adapter="own"), with_copies.logits(IDS)) < 3e-4
    tensors = load_file(path := tmp_path / "c/adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.base_layer.weight"][7] *= -1
    save_file(tensors, path)
    refused(path.parent, "replaces embedding")
    own = shutil.copytree(tuned["all"].folder, tmp_path / "b")
    add_tokenizer(own)
    LLM(base.folder, adapters={"own": own}).close()
    (own / "chat_template.jinja").write_text("{{ messages[0].content }}")
    refused(own, "chat template")
    LLM(base.folder, adapters={"own": own}, tokenizer=own).close()
    (own / "chat_template.jinja").unlink()
    definition = (own / "tokenizer.json").read_text()
    (own / "tokenizer.json").write_text(definition.replace("<|turn|>", "<|mine|>"))
    refused(own, "tokenizer")


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantising_hides_no_trained_embedding(base, tuned, precision, tmp_path):
    built, path = tmp_path / "built", tmp_path / "own/adapter_model.safetensors"
    build(locate(base.folder), built, precision)
    tuned["uneven"].model.save_pretrained(tmp_path / "frozen", save_embedding_layers=True)
    LLM(built, adapters={"own": tmp_path / "frozen"}, device="cpu").close()
    tuned["all"].model.save_pretrained(path.parent, save_embedding_layers=True)
    tensors = load_file(path)
    tensors["base_model.model.model.embed_tokens.weight"] *= 1.02
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"replaces (embedding|head).*LLM\("):
        LLM(built, adapters={"own": path.parent})


def test_adapters_of_experts_or_of_another_base_are_refused(base, tuned, tmp_path):
    model = tiny("qwen3_moe", tmp_path / "moe")
    own = tune(model, tmp_path / "own", target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ModelError, match=r"experts.*LLM\("):
        LLM(tmp_path / "moe", adapters={"own": own.folder})
    tiny_llama(tmp_path / "other", intermediate_size=64)
    with pytest.raises(ModelError, match="does not fit its base"):
        LLM(tmp_path / "other", adapters=folders(tuned))
