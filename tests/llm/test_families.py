"""Every family against transformers, on prompts that are longer than its window."""

import functools

import numpy as np
import pytest
import torch
from checkpoints import FAMILIES, VOCAB_SIZE, WINDOW, longrope, tiny
from hypothesis import example, given, settings
from hypothesis import strategies as st
from references import logits_of, mean_kl, row_kls, tokens

from kvdecode import LLM, SamplingParams
from kvdecode.files import locate
from kvdecode.weights import build

PROMPT = tokens(270)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 8.0}


def heads(count, kv_count, size):
    return {"num_attention_heads": count, "num_key_value_heads": kv_count, "head_dim": size}


# Each has its namesake's head size, ratio of heads and settings, but not its width or depth.
MODELS = {
    "llama-2": ("llama", heads(2, 2, 128) | {"rms_norm_eps": 1e-5}),
    "llama-3.2": ("llama", heads(4, 1, 64) | {
        "rope_theta": 5e5, "max_position_embeddings": 131072, "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }),
    "mistral-0.3": ("mistral", heads(4, 1, 128) | {"sliding_window": None, "rope_theta": 1e6}),
    "smollm3-128k": ("smollm3", heads(4, 1, 128) | {
        "num_hidden_layers": 4, "no_rope_layer_interval": 4, "max_position_embeddings": 131072,
        "rope_theta": 5e6,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 65536},
    }),
    "qwen2.5-0.5b": ("qwen2", heads(14, 2, 64) | {"rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", heads(5, 1, 128) | {"rope_theta": 1e6, "rope_scaling": YARN}),
    "phi-3-mini-128k": ("phi3", heads(2, 2, 96) | longrope(4096, 48) | {
        "hidden_size": 192, "max_position_embeddings": 131072, "sliding_window": 262144,
    }),
    "phi-4-mini": ("phi3", heads(3, 1, 128) | longrope(200, 48) | {
        "hidden_size": 384, "partial_rotary_factor": 0.75, "tie_word_embeddings": True,
    }),
    "gemma-2-27b": ("gemma2", heads(2, 1, 128) | {"query_pre_attn_scalar": 144}),
    "gemma-2-9b": ("gemma2", heads(2, 1, 256) | {
        "query_pre_attn_scalar": 256, "sliding_window": 128,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
    }),
    "gemma-3-4b": ("gemma3_text", heads(2, 1, 256) | {
        "query_pre_attn_scalar": 256, "num_hidden_layers": 7, "layer_types": None,
        "rope_scaling": LINEAR,
    }),
    "granite-3.3-2b": ("granite", heads(4, 1, 64) | {
        "attention_multiplier": 0.015625, "residual_multiplier": 0.22, "logits_scaling": 8.0,
        "rope_theta": 1e7, "tie_word_embeddings": True,
    }),
    "pythia-2.8b": ("gpt_neox", {"hidden_size": 160, "num_attention_heads": 2, "rotary_pct": 0.25}),
}  # fmt: skip
VARIANTS = [
    ("gemma2", {"attention_bias": True, "sliding_window": 2, "tie_word_embeddings": False}),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    ("gemma3_text", {"dtype": torch.bfloat16, "max_shard_size": "50KB", "rope_scaling": YARN}),
    ("gemma4_text", {"enable_moe_block": False, "attention_bias": True, "attention_k_eq_v": True}),
    ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
    ("gpt_oss", {"dtype": torch.bfloat16, "swiglu_alpha": 1.2, "attention_bias": False}),
    ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    ("granitemoehybrid", {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 2}),
    ("granitemoehybrid", {"layer_types": ["mamba"] * 3, "mamba_n_groups": 1}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
    ("mixtral", {"sliding_window": WINDOW, "num_experts_per_tok": 4}),
    ("qwen3_5_text", {"attention_bias": True, "linear_num_key_heads": 4, "hidden_act": "gelu"}),
    ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": []}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    ("gpt_neox", {"tie_word_embeddings": True, "rotary_pct": 0.3}),
    ("granite", {"attention_bias": True, "mlp_bias": True}),
    ("phi3", {"partial_rotary_factor": 0.5, **longrope(100, 3), "sliding_window": WINDOW}),
    ("phi3", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 0}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW}),
]


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name not in ("gpt2", "llama")])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, tiny(request.param, folder)


def assert_matches(folder, model, ids=PROMPT, bound=2e-4):
    logits = LLM(folder, precision="fp32", max_length=len(ids) + 1, threads=1).logits(ids)
    np.testing.assert_allclose(logits, logits_of(model, ids), atol=bound)


@functools.lru_cache(maxsize=1)
def expected_of(model):
    return logits_of(model, PROMPT)


def divergence(model, logits):
    """For two layers, where a recurrent one counts twice, because its errors last.

    With experts it is the median token's, because any rounding can turn a near tie.
    """
    routes = any("experts" in name for name, _ in model.named_modules())
    each = row_kls(expected_of(model), logits)
    recurrent = sum(name.endswith("A_log") for name, _ in model.named_parameters())
    return (
        (np.median if routes else np.mean)(each) * 2 / (model.config.num_hidden_layers + recurrent)
    )


def test_logits_match_transformers(family, isa):
    assert_matches(*family)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [*MODELS.values(), *VARIANTS],
    ids=[*MODELS, *(f"{name}-{next(iter(config))}" for name, config in VARIANTS)],
)
def test_a_variant_matches_transformers(tmp_path, model_type, config):
    assert_matches(tmp_path, tiny(model_type, tmp_path, **config).float())


@pytest.mark.parametrize(
    ("model_type", "config", "length"),
    [
        ("phi3", {"sliding_window": 2047, "max_position_embeddings": 4096}, 2200),
        ("gemma3_text", {"sliding_window": 512}, 700),
        ("mistral", {"sliding_window": 4096}, 4200),
        ("phi3", longrope(4096), 4096),
        ("phi3", longrope(4096), 4097),
    ],
)
def test_real_windows_and_original_contexts(tmp_path, model_type, config, length):
    config = {"max_position_embeddings": 131072, **heads(2, 1, 12), "hidden_size": 24, **config}
    assert_matches(tmp_path, tiny(model_type, tmp_path, **config), tokens(length), 1e-3)


@settings(max_examples=20)
@given(
    model_type=st.sampled_from(["gemma2", "gemma3_text", "mistral"]),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 9),
    size=st.integers(8, 128).map(lambda pairs: 2 * pairs),
    window=st.integers(2, 200),
    widths=st.tuples(st.integers(1, 3), st.integers(5, 70), st.integers(VOCAB_SIZE, 400)),
)
@example(model_type="mistral", kv_heads=1, group=71, size=16, window=128, widths=(1, 33, 337))
def test_any_shape_matches_transformers(
    tmp_path_factory, model_type, kv_heads, group, size, window, widths
):
    count, folder = kv_heads * group, tmp_path_factory.mktemp("shape")
    config = heads(count, kv_heads, size) | {"sliding_window": window}
    config["hidden_size"] = count * (widths[0] + 40 // count)
    config["intermediate_size"], config["vocab_size"] = widths[1:]
    if model_type != "mistral":
        config["query_pre_attn_scalar"] = size
    assert_matches(folder, tiny(model_type, folder, **config), bound=1e-3)


def test_greedy_tokens_match_transformers_alone_and_batched(family):
    folder, model = family
    prompts = [PROMPT[:120], tokens(WINDOW - 5, seed=1), tokens(3, seed=2)]
    penalty = {"repetition_penalty": 1.5}  # or a random model with a tied head repeats one token
    expected = [
        model.generate(
            torch.tensor([ids]), do_sample=False, min_new_tokens=12, max_new_tokens=12, **penalty
        )[0, len(ids) :].tolist()
        for ids in prompts
    ]
    params = SamplingParams(min_tokens=12, max_tokens=12, **penalty)
    llm = LLM(folder, prefix_cache=False, threads=2)
    assert [llm.generate(ids, params).token_ids for ids in prompts] == expected
    assert [done.token_ids for done in llm.generate_batch(prompts, params)] == expected


@pytest.mark.parametrize(("precision", "kv_dtype"), [("fp32", "fp32"), ("int4", "int8")])
def test_chunks_threads_neighbours_and_prefixes_change_nothing(family, precision, kv_dtype):
    options = {"precision": precision, "kv_dtype": kv_dtype}
    llm, seen = LLM(family[0], threads=3, **options), []
    llm._loop.scheduler.limits.step_tokens = 23
    llm.generate(PROMPT[:100], max_tokens=1)
    params = SamplingParams(
        max_tokens=12, ignore_eos=True, logits_processor=lambda _, row: seen.append(row.copy())
    )
    _, done = llm.generate_batch(
        [tokens(50, 1), PROMPT[:250]], [SamplingParams(max_tokens=20), params]
    )
    assert done.cached_tokens == 96
    whole = LLM(family[0], threads=1, **options).logits(PROMPT[:250] + done.token_ids)
    np.testing.assert_array_equal(seen, whole[249:-1])


@pytest.mark.parametrize(("kv_dtype", "bound"), [("fp16", 1e-5), ("int8", 1e-3)])
def test_a_narrow_cache_stays_close(family, kv_dtype, bound):
    folder, model = family
    logits = LLM(folder, kv_dtype=kv_dtype, threads=1).logits(PROMPT)
    assert 0 < divergence(model, logits) < bound


def test_a_large_bias_on_keys_that_do_not_rotate_costs_a_narrow_cache_nothing(tmp_path):
    model = tiny("gpt_neox", tmp_path)
    expected = logits_of(model, PROMPT)
    for layer in model.gpt_neox.layers:
        layer.attention.query_key_value.bias.view(3, 3, 24)[:, 1, 6:] += 100
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(logits_of(model, PROMPT), expected, atol=1e-3)
    assert mean_kl(expected, LLM(tmp_path, kv_dtype="int8", threads=1).logits(PROMPT)) < 1e-3


@pytest.mark.parametrize(
    ("precision", "bound"), [("fp16", 1e-4), ("bf16", 1e-3), ("int8", 5e-3), ("int4", 0.3)]
)
def test_a_built_folder_gives_the_logits_of_its_checkpoint(family, tmp_path, precision, bound):
    folder, model = family
    build(locate(folder), tmp_path / "built", precision)
    expected = LLM(folder, precision=precision, threads=1).logits(PROMPT)
    np.testing.assert_array_equal(LLM(tmp_path / "built", threads=1).logits(PROMPT), expected)
    assert divergence(model, expected) < bound
