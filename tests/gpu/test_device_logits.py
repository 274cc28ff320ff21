"""Each kind of graph gives the CPU's logits on the device, and does its work there."""

import pytest
from checkpoints import gains_of
from device_pairs import Recording, ids
from quantised_rows import mixed_llama
from transformers import AutoModelForCausalLM

from kvdecode.runtime import library
from kvdecode.weights.formats import INT4, INT8
from kvdecode.weights.quantise import convert

ATTENTION = {"paged": "PagedAttention", "shared": "GroupQueryAttention"}


def providers(both, operator):
    return {place for kind, place in both.runner.session.placements() if kind == operator}


def provider_of(device):
    return "WebGpuExecutionProvider" if device == "webgpu" else "CUDAExecutionProvider"


def rounded(folder, precision, copy):
    """The checkpoint with its weights at their quantised values, still as float32.

    The CPU's own int8 and int4 kernels round activations too, which a GPU's do not.
    """

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and not name.startswith("transformer.w"):  # GPT-2's tables stay exact
            matrix = weight.numpy().T if ".h." in name else weight.numpy()
            is_table = "embed_tokens" in name or "lm_head" in name
            format = INT8 if is_table or precision == "int8" else INT4
            gains = gains_of(model, name.removesuffix(".weight"))
            matrix[:] = convert(matrix.copy(), format, gains).floats()
    model.save_pretrained(copy)
    return copy


@pytest.mark.parametrize("capture", [True, False], ids=["captured", "uncaptured"])
@pytest.mark.parametrize("form", ATTENTION)
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_built_model(pair, device, models, tmp_path, family, precision, form, capture):
    folder = models[family]
    reference = None if precision == "fp16" else rounded(folder, precision, tmp_path / "rounded")
    both = pair(folder, reference=reference, precision=precision, form=form, capture=capture)
    stats, session = both.llm.stats(), both.runner.session
    assert (stats.runner, stats.device, stats.precision) == (form, device, precision)
    assert providers(both, ATTENTION[form]) == {provider_of(device)}
    assert session.operators_on_cpu() == set()
    both.check_conversation()
    can_capture = form == "shared" or tuple(map(int, library.start().split(".")[:2])) >= (1, 29)
    assert (session.captures, session.captured_runs > 0) == (capture and can_capture,) * 2


def test_weights_that_were_quantised_elsewhere(pair, tmp_path):
    kept, floats = mixed_llama(tmp_path)
    both = pair(kept, reference=floats)
    assert both.runner.session.operators_on_cpu() == set()
    both.check_conversation()


@pytest.mark.parametrize("runner", ["shared", "alternating", "static"])
def test_an_export(pair, device, exports, runner):
    both = pair(exports[runner], rewrite=False)
    assert (both.llm.stats().runner, both.llm.stats().device) == (runner, device)
    if runner != "shared":
        assert providers(both, "Softmax") == {provider_of(device)}
    elif device == "webgpu":  # It is a float32 graph, and CUDA's kernel takes only 16 bits.
        assert providers(both, ATTENTION[runner]) == {provider_of(device)}
    both.check_conversation()


def test_a_rewritten_export(pair, device, exports):
    both = pair(exports["alternating"])
    assert both.llm.stats().device == device
    assert providers(both, ATTENTION[both.llm.stats().runner]) == {provider_of(device)}
    both.check_conversation()


def test_a_quantised_export_is_left_as_it_is(pair, exports):
    assert pair(exports["shared"]).llm.stats().runner == "shared"


def test_a_long_prompt_through_multi_head_attention(pair, exports):
    pair(exports["multi-head"], rewrite=False).check_batch(Recording(ids(40, 0), 2))
