"""What sets the families apart gives transformers' logits on the device."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoints import WINDOW
from device_pairs import Pair, Recording, RoutedPair, ids, load
from gpu_families import SHORT_LENGTH, exact_at

from kvdecode import DeviceError


@pytest.fixture
def family(device, tmp_path):
    with ExitStack() as stack:

        def both(name, **arguments):
            model = exact_at(arguments.get("precision", "auto"), name, tmp_path)
            reference = SimpleNamespace(logits=lambda x: model(torch.tensor([x])).logits[0].numpy())
            llm = stack.enter_context(load(tmp_path, device, **arguments))
            routes = any("experts" in name or "_moe" in name for name in model.state_dict())
            return (RoutedPair if routes else Pair)(llm, reference)

        yield both


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("even gemma3", "shared"),
        ("even qwen3 with yarn", "paged"),
        ("even serial neox", "paged"),
        ("even serial neox", "shared"),
        ("gpt_neox", "paged"),
        ("granite", "shared"),
        ("ministral3", "paged"),
        ("qwen3_moe", "paged"),
        ("granitemoe", "shared"),
        ("gemma4_text", "shared"),
        ("wide gemma4", "shared"),
        ("lfm2_moe", "shared"),
        ("qwen3_5_moe_text", "shared"),
        ("granitemoehybrid", "shared"),
        ("no attention", "shared"),
    ],
)
def test_a_family(family, name, form):
    both = family(name, form=form)
    assert both.llm.stats().runner == form
    assert both.runner.session.operators_on_cpu() == set()
    both.check_conversation()


@pytest.mark.parametrize(
    ("name", "precision"), [("mxfp4", "auto"), ("even gpt_oss", "int4"), ("even qwen3_moe", "int4")]
)
def test_quantised_experts(family, device, name, precision):
    both = family(name, precision=precision)
    is_fused = "QMoE" in dict(both.runner.session.placements())
    assert is_fused == (precision == "int4" or device != "webgpu")
    assert both.runner.session.operators_on_cpu() == set()
    both.check_conversation()


@pytest.mark.parametrize("capture", [True, False], ids=["captured", "uncaptured"])
@pytest.mark.parametrize("form", ["paged", "shared"])
def test_short_and_long_sequences_in_one_batch(family, form, capture):
    both = family("partial longrope", form=form, capture=capture)
    assert both.runner.session.operators_on_cpu() == set()
    recordings = [Recording(ids(length, 0), 5) for length in (9, SHORT_LENGTH - 2, 60)]
    both.llm.generate_batch([r.prompt for r in recordings], [r.params for r in recordings])
    for recording in recordings:
        fresh = [both.cpu.logits(recording.prompt + recording.tokens[:n])[-1] for n in range(5)]
        both.compare(recording.rows, np.stack(fresh))


def test_a_window_gets_a_form_that_computes_it(family, device):
    both = family("even gemma3", form="paged")
    assert both.llm.stats().runner == ("shared" if device == "webgpu" else "paged")
    both.check_batch(Recording(ids(WINDOW - 3, 0), 8), Recording(ids(3 * WINDOW, 0), 8))


def test_capped_scores_are_computed_or_refused(family, device):
    if device == "webgpu":
        with pytest.raises(DeviceError, match="attn_logit_softcapping"):
            family("gemma2")
    else:
        family("gemma2").check_conversation()
