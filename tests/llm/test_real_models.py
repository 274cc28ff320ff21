"""Real models against transformers, on English prose. Run with -s to see the figures."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from references import logits_of, mean_kl

from kvdecode import LLM

pytestmark = pytest.mark.hub

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
]
PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
TOKENS = 1024  # all of GPT-2's positions
PROMPT_TOKENS = 80


class Reference:
    def __init__(self, name):
        self.name = name
        self.ids = transformers.AutoTokenizer.from_pretrained(name).encode(PROSE)[:TOKENS]
        assert len(self.ids) == TOKENS
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.logits = logits_of(self.model, self.ids)

    def check_greedy(self, llm, **settings):
        """If each token is the likeliest after those before it, `generate` gives the same ones."""
        prompt = self.ids[:PROMPT_TOKENS]
        made = llm.generate(prompt, min_tokens=64, max_tokens=64, **settings).token_ids
        logits = logits_of(self.model, prompt + made[:-1])[PROMPT_TOKENS - 1 :]
        logits[:, self.model.generation_config.eos_token_id] = -np.inf
        assert (len(made), made) == (64, logits.argmax(1).tolist())


@pytest.fixture(scope="module", params=MODELS)
def reference(request):
    return Reference(request.param)


def test_fp32_matches_transformers(reference):
    with LLM(reference.name, precision="fp32") as llm:
        assert llm.tokenize(PROSE)[:TOKENS] == reference.ids
        error = abs(llm.logits(reference.ids) - reference.logits).max()
        reference.check_greedy(llm, temperature=0)
    print(f"{reference.name} fp32: largest error {error:.1e}")
    assert error < 5e-3


@pytest.mark.parametrize(("precision", "bound"), [("auto", 1e-5), ("int8", 0.004)])
def test_divergence_from_fp32(reference, precision, bound):
    with LLM(reference.name, precision=precision) as llm:
        divergence = mean_kl(reference.logits, llm.logits(reference.ids))
    print(f"{reference.name} {precision}: mean KL {divergence:.2e}")
    assert divergence < bound


def test_an_int8_cache_adds_little_divergence(reference):
    with LLM(reference.name, kv_dtype="int8") as llm:
        divergence = mean_kl(reference.logits, llm.logits(reference.ids))
    print(f"{reference.name} with an int8 cache: mean KL {divergence:.2e}")
    assert divergence < 0.01


@pytest.mark.parametrize("reference", ["EleutherAI/pythia-160m"], indirect=True)
def test_pythia(reference):
    """Its logits are near 800, where transformers' own float32 is 6e-3 from its float64."""
    for precision, bound in [("fp32", 1e-6), ("auto", 1e-4), ("int8", 0.006)]:
        with LLM(reference.name, precision=precision) as llm:
            assert llm.tokenize(PROSE)[:TOKENS] == reference.ids
            divergence = mean_kl(reference.logits, llm.logits(reference.ids))
            if precision == "fp32":
                reference.check_greedy(llm)
        print(f"{reference.name} {precision}: mean KL {divergence:.2e}")
        assert divergence < bound
    with LLM(reference.name, kv_dtype="int8") as llm:
        assert mean_kl(reference.logits, llm.logits(reference.ids)) < 0.005


@pytest.mark.parametrize("reference", [MODELS[1]], indirect=True)
@pytest.mark.parametrize(("precision", "bound"), [("int6", 0.015), ("int4", 0.2)])
def test_low_bit_weights(reference, precision, bound):
    with LLM(reference.name, precision=precision) as llm:
        assert mean_kl(reference.logits, llm.logits(reference.ids)) < bound


def test_a_cached_model_needs_neither_the_network_nor_its_download(tmp_path, monkeypatch):
    with LLM(MODELS[1], precision="int8") as llm:
        expected = llm.generate("The capital of France is", max_tokens=8).text
    assert "Paris" in expected
    code = (
        "import os, sys\n"
        "CALLS = 'socket.connect', 'socket.getaddrinfo', 'socket.sendto'\n"
        "sys.addaudithook(lambda event, _: event in CALLS and os._exit(3))\n"
        "from kvdecode import LLM\n"
        "llm = LLM(sys.argv[1], precision='int8')\n"
        "print(llm.generate('The capital of France is', max_tokens=8).text, end='')"
    )
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.check_output([sys.executable, "-c", code, MODELS[1]], text=True) == expected


def test_a_mixture_of_experts():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(PROSE)[:384]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = logits_of(model, ids)
    del model
    for precision, bound in [("auto", 1e-3), ("int8", 0.01)]:
        with LLM(name, precision=precision, device="cpu") as llm:
            assert llm.tokenize(PROSE)[: len(ids)] == ids
            divergence = mean_kl(expected, llm.logits(ids))
            print(f"{name} at {precision}: KL {divergence:.2e}")
            assert divergence < bound
