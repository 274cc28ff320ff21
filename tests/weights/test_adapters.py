"""One adapter over its base, against peft's unmerged logits."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors
import torch
import transformers
from checkpoints import FAMILIES, VOCAB_SIZE, save, tiny, tiny_llama, tiny_mxfp4
from peft_adapters import IDS, edit_settings, logits_of, tune
from safetensors.torch import load_file, save_file

from kvdecode import LLM, ModelError, runtime
from kvdecode.cli.build import build
from kvdecode.weights import find_tuned
from kvdecode.weights.formats import FP16
from kvdecode.weights.readers import open_weights, read_description

ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


def logits(model, ids=IDS, **options):
    with LLM(model, device="cpu", threads=1, max_length=64, **options) as llm:
        return llm.logits(ids)


def assert_matches(adapter, base, model, **options):
    """The adapter must matter, or matching would show nothing."""
    expected = logits_of(model)
    np.testing.assert_allclose(logits(adapter, base=base, **options), expected, atol=1e-3)
    with model.disable_adapter():
        assert np.abs(logits_of(model) - expected).max() > 0.05


def edit_tensors(folder, edit):
    tensors = edit(load_file(folder / WEIGHTS))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / WEIGHTS)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return folder, tiny_llama(folder, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, tune(llama[1], folder)


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain[0], tmp_path / "adapter")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_of_every_family(tmp_path, family):
    base = tiny(family, tmp_path / "base")
    kinds = torch.nn.Linear, torch.nn.Embedding, transformers.Conv1D
    modules = [name for name, module in base.named_modules() if isinstance(module, kinds)]
    parameters = [
        name
        for name, values in base.named_parameters()
        if re.search(r"(experts\.\w+_proj|(\.gate|router)\.weight)$", name) and values.ndim > 1
        if name.removesuffix(".weight") not in modules
    ]
    model = tune(
        base,
        tmp_path / "adapter",
        size=0.05,
        target_modules="|".join(map(re.escape, modules)),
        target_parameters=parameters,
        use_dora=not parameters,
    )
    assert_matches(tmp_path / "adapter", tmp_path / "base", model)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"use_rslora": True, "layers_to_transform": 1, "target_modules": ["v_proj"]}),
        (
            "phi3",
            {
                "rank_pattern": {"qkv_proj": 7, r"layers\.1\.mlp\..*": 2},
                "alpha_pattern": {"o_proj": 1.5, "^model.layers.0.mlp.gate_up_proj": 20},
            },
        ),
        ("llama", {"exclude_modules": ["layers.0.mlp.up_proj"], "target_modules": ["up_proj"]}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        ("gpt2", {"bias": "all", "lora_bias": True}),
        ("gpt_neox", {"bias": "lora_only", "lora_bias": True}),
        ("gpt_oss", {"bias": "all", "target_parameters": EXPERTS[:1]}),
        ("gemma3_text", {"modules_to_save": ["norm", *ENDS]}),
        ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["c_attn", "wpe"]}),
        ("qwen3_next", {"target_modules": ["o_proj"], "modules_to_save": ["linear_attn", "mlp"]}),
        ("mixtral", {}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("qwen3_moe", {"target_parameters": EXPERTS[::-1], "rank_pattern": {EXPERTS[1]: 2}}),
    ],
)
def test_the_settings_that_change_the_maths(tmp_path, family, config):
    model = tune(tiny(family, tmp_path / "base"), tmp_path / "adapter", **config)
    assert_matches(tmp_path / "adapter", tmp_path / "base", model)


@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ENDS[:1]}, False),
        ({"target_modules": ENDS[1:]}, False),
        ({"target_modules": ENDS, "ensure_weight_tying": True}, True),
        ({"modules_to_save": ENDS[:1]}, False),
        ({"modules_to_save": ENDS[1:]}, False),
        ({"modules_to_save": ENDS}, False),
        ({"modules_to_save": ENDS[:1], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [12, 3]}, True),
        ({"trainable_token_indices": {"embed_tokens": [12], "lm_head": [3, 5]}}, False),
    ],
)
def test_tied_embeddings(tied, tmp_path, config, stays_tied):
    assert_matches(tmp_path, tied[0], tune(tied[1], tmp_path, **config))
    weights, _ = open_weights(find_tuned(tmp_path, base=tied[0])[0], "auto")
    assert ("head.weight" not in weights.shapes) == stays_tied


@pytest.mark.parametrize(
    ("base", "added", "config"),
    [
        ("llama", 9, {"modules_to_save": ENDS}),
        ("llama", -5, {"saves_embeddings": True}),
        ("tied", 9, {"target_modules": ENDS}),
        ("tied", 9, {"modules_to_save": ENDS[:1], "saves_embeddings": True}),
        ("tied", 9, {"trainable_token_indices": [VOCAB_SIZE + 1], "saves_embeddings": True}),
        ("tied", 2, {"trainable_token_indices": [VOCAB_SIZE + 1, 3, VOCAB_SIZE]}),
    ],
)
def test_a_resized_vocabulary(request, tmp_path, base, added, config):
    folder, model = request.getfixturevalue(base)
    model, ids = copy.deepcopy(model), [*IDS, VOCAB_SIZE + added - 1]
    model.resize_token_embeddings(VOCAB_SIZE + added, mean_resizing=False)
    expected = logits_of(tune(model, tmp_path / "adapter", **config), ids)
    build(str(tmp_path / "adapter"), tmp_path / "built", base=str(folder))
    for got in (logits(tmp_path / "adapter", ids, base=folder), logits(tmp_path / "built", ids)):
        np.testing.assert_allclose(got, expected, atol=1e-3)


def test_new_tokens_without_their_rows_are_refused(llama, tmp_path):
    model = copy.deepcopy(llama[1])
    model.resize_token_embeddings(VOCAB_SIZE + 1, mean_resizing=False)
    tune(model, tmp_path, trainable_token_indices=[VOCAB_SIZE])
    with pytest.raises(ModelError, match=r"311 to 312.*head.*save_embedding_layers"):
        logits(tmp_path, base=llama[0])


def test_experts_that_were_trained_one_by_one(tmp_path, monkeypatch):
    """As transformers 4 held them. peft fuses such an adapter as it loads it."""
    base, folder = tiny("mixtral", tmp_path / "base"), tmp_path / "adapter"
    tune(base, folder, target_modules=["q_proj"])
    edit_settings(folder, target_modules=["q_proj", "gate", "w1", "w2", "w3"])
    shapes = {"gate": (4, 72)}
    for expert in range(4):
        each = {"w1": (107, 72), "w3": (107, 72), "w2": (72, 107)}
        shapes |= {f"experts.{expert}.{name}": shape for name, shape in each.items()}
    generator = torch.Generator().manual_seed(0)
    more = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}.lora_{part}.weight": 0.1
        * torch.randn(shape, generator=generator)
        for layer in range(2)
        for name, (outputs, inputs) in shapes.items()
        for part, shape in {"A": (4, inputs), "B": (outputs, 4)}.items()
    }
    edit_tensors(folder, lambda tensors: tensors | more)
    monkeypatch.setattr("kvdecode.weights.rows.SLAB_VALUES", 700)
    assert_matches(folder, tmp_path / "base", peft.PeftModel.from_pretrained(base, folder))


def test_a_tower_is_passed_over(tmp_path):
    text = FAMILIES["gemma3_text"] | {"vocab_size": VOCAB_SIZE}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    base, folder = tmp_path / "base", tmp_path / "adapter"
    whole = save(transformers.Gemma3ForConditionalGeneration(config), base)
    model = tune(whole, folder, modules_to_save=["multi_modal_projector"])
    assert any("vision_tower" in name for name in load_file(folder / WEIGHTS))
    assert_matches(folder, base, model)
    older = ("model.model.language_model.", "model.language_model.model.")
    edit_tensors(folder, lambda tensors: {n.replace(*older): t for n, t in tensors.items()})
    assert_matches(folder, base, model)
    edit_tensors(folder, lambda tensors: {n: t for n, t in tensors.items() if "vision" in n})
    with pytest.raises(ModelError, match="no tensor for the text model"):
        logits(folder, base=base)


@pytest.mark.parametrize("words", [False, True])
def test_a_small_adapter_survives_a_base_in_bf16(tmp_path, monkeypatch, words):
    monkeypatch.setattr(runtime, "has_fast_words", lambda: words)
    base = tiny_llama(tmp_path / "base", dtype=torch.bfloat16).float()
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    expected = logits_of(tune(base, tmp_path / "adapter", size=0.012, target_modules=targets))

    def lost(**options):
        got = logits(tmp_path / "adapter", base=tmp_path / "base", **options)
        return np.std(got - expected) / np.std(logits_of(base) - expected)

    assert lost() < 0.15 < 0.4 < lost(precision="bf16")
    weights, _ = open_weights(find_tuned(tmp_path / "adapter", base=tmp_path / "base")[0], "auto")
    assert {weights.format(n) for n, shape in weights.shapes.items() if shape[1:]} == {FP16}


def test_experts_in_mxfp4_are_widened_only_where_they_change(tmp_path):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    model = tune(tiny_mxfp4(base), folder, target_parameters=["1.mlp.experts.down_proj"])
    assert_matches(folder, base, model, precision="fp32")
    weights, _ = open_weights(find_tuned(folder, base=base)[0], "auto")
    assert [str(weights.format(f"layers.{n}.expert_up.weight")) for n in (0, 1)] == [
        "mxfp4",
        "fp16",
    ]
    build(str(folder), tmp_path / "built", base=str(base))
    np.testing.assert_allclose(logits(tmp_path / "built"), logits_of(model), atol=5e-3)


@pytest.mark.parametrize("kind", ["built", "gptq", "gguf"])
def test_a_base_that_is_no_plain_checkpoint(llama, tmp_path, kind):
    """The reference is a Llama with the base's values."""
    here = Path(__file__).parent
    bases = {"gptq": here / "quantised/gptq-4", "gguf": here / "converted/llama.gguf"}
    if (base := bases.get(kind)) is None:
        build(str(llama[0]), base := tmp_path / "base", "int4")
    source, _ = find_tuned(base)
    weights, text = open_weights(source, "auto")
    config = transformers.AutoConfig.from_pretrained(text)
    config.quantization_config = None
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, at in read_description(source)[2].locations.items():
        if shape := weights.shapes.get(name):
            values = weights.rows(name, 0, shape[0]).floats() if shape[1:] else weights.vector(name)
            model.get_parameter(at.names[0]).data.copy_(torch.tensor(values))
    ids = [*range(30)]
    expected = logits_of(tune(model, tmp_path / "adapter"), ids)
    got = logits(tmp_path / "adapter", ids, base=base, precision="fp32")
    np.testing.assert_allclose(got, expected, atol=1e-3)
    build(str(tmp_path / "adapter"), tmp_path / "built", base=str(base))
    assert np.std(logits(tmp_path / "built", ids) - expected) < 0.005 * expected.std()
    (tmp_path / "adapter/generation_config.json").write_text('{"max_new_tokens": 2}')
    with LLM(tmp_path / "adapter", base=base, device="cpu") as llm:
        assert llm.stats().precision == weights.precision
        assert np.std(llm.logits(ids) - expected) < 0.05 * np.std(logits_of(model, ids) - expected)
        assert len(llm.generate([5], ignore_eos=True).token_ids) == 2
    expected = logits_of(tune(model, tmp_path / "wider", modules_to_save=["norm"]), ids)
    assert np.std(logits(tmp_path / "wider", ids, base=base) - expected) < 0.005 * expected.std()


def test_quantising_calibrating_and_drafting_follow_the_adapter(llama, plain):
    (folder, model), base = plain, llama[0]
    expected = logits_of(model)
    moved = np.std(logits_of(llama[1]) - expected)
    assert np.std(logits(folder, base=base, precision="int8") - expected) < 0.1 * moved
    got = logits(folder, base=base, precision="int4", calibration="self")
    assert np.std(got - expected) < 0.5 * moved
    with LLM(folder, base=base, speculate="self", device="cpu") as llm:
        drafter = llm._loop.speculator.drafter.runner
        drafter.step([runtime.Row(IDS[:16], 0, [0], 16)])
        assert np.std(drafter.logits[:16] - expected[:16]) < 0.5 * moved
        greedy = model.generate(torch.tensor([IDS]), max_new_tokens=12, do_sample=False)
        tokens = llm.generate(IDS, max_tokens=12, temperature=0).token_ids
        assert list(tokens) == greedy[0, len(IDS) :].tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'.*merge_and_unload"),
        ({"peft_type": None}, "peft_type None"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        *(
            ({"init_lora_weights": init}, f"'{init}', which changes the base")
            for init in ("pissa", "pissa_niter_4", "olora", "loftq", "corda", "lora_ga", "new")
        ),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens.*aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_new_thing": 1, "unset_thing": None}, "'use_new_thing', which kvdecode does not"),
        ({"r": 0}, r"not valid.*\$\.r"),
        ({"r": 8}, r"has shape \[4, 107\].*imply \[8, 107\]"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "pattern"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"lora_bias": True}, "lora_bias.*no bias"),
        ({"trainable_token_indices": [1]}, "lacks their rows"),
    ],
)
def test_settings_that_are_refused(llama, adapter, changes, cause):
    edit_settings(adapter, **changes)
    with pytest.raises(ModelError, match=cause):
        logits(adapter, base=llama[0])


UP = "base_model.model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model.model.score.weight": torch.ones(2, 72)}, "no place for .*score"),
        ({f"{UP}.lora_E": torch.ones(4, 1)}, "no place for .*lora_E"),
        ({f"{UP}.base_layer.bias": torch.ones(107)}, "no place for .*bias"),
        ({f"{UP}.lora_magnitude_vector": torch.ones(107)}, "has a lora_magnitude_vector"),
        ({f"{UP}.lora_B.weight": None}, "has no lora_B"),
        ({f"{UP}.lora_A.weight": None, f"{UP}.lora_B.weight": None}, "nothing for .*0.mlp.up"),
        ({f"{UP}.lora_B.default.weight": torch.ones(107, 4)}, "repeats"),
        ({f"{UP}.lora_B.weight": torch.ones(0)}, r"shape \[0\]"),
        ({f"{UP}.lora_B.weight": torch.ones(107, 4, dtype=torch.int32)}, "type I32"),
        ({f"{UP}.lora_B.weight": torch.full((107, 4), torch.nan)}, "NaN"),
    ],
)
def test_tensors_that_are_refused(llama, adapter, changes, cause):
    edit_tensors(adapter, lambda old: {n: t for n, t in (old | changes).items() if t is not None})
    with pytest.raises(ModelError, match=cause):
        logits(adapter, base=llama[0])


def test_a_truncated_file_is_refused(llama, adapter):
    (adapter / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ModelError, match="truncated"):
        logits(adapter, base=llama[0])


def test_the_cure_for_a_pickle_works(llama, plain, adapter, monkeypatch):
    (adapter / WEIGHTS).unlink()
    plain[1].save_pretrained(adapter, safe_serialization=False)
    with pytest.raises(ModelError, match="pickled") as refusal:
        logits(adapter, base=llama[0])
    monkeypatch.chdir(adapter)
    exec(str(refusal.value).partition("folder: ")[2], {"torch": torch, "safetensors": safetensors})
    assert_matches(adapter, llama[0], plain[1])
