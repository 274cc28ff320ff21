"""Every kind of model against results that transformers gave on x86-64 Linux.

Running this file writes those of the model from the hub.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from portable import TESTS

from kvdecode import LLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_RESULTS = Path(__file__).with_name("smollm2.json")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"ignore_eos": True, "temperature": 0}


def each(pattern):
    paths = sorted(TESTS.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[f"{p.parent.name}-{p.stem}" for p in paths])


@each("weights/converted/*.gguf")
def test_a_family_from_its_gguf_file(path, folder):
    with LLM(shutil.copy(path, folder), precision="fp32", kv_dtype="fp32", max_length=40) as llm:
        logits = llm.logits([*range(30)])
    bound = 2e-3 if path.stem.endswith("mxfp4") else 2e-4  # Its experts' inputs have 15 bits.
    np.testing.assert_allclose(logits, np.load(path.with_suffix(".npy")), atol=bound)


@each("weights/quantised/*/logits.npy")
def test_a_quantised_checkpoint(path, folder):
    with LLM(shutil.copytree(path.parent, folder / "mödel"), precision="fp32") as llm:
        np.testing.assert_allclose(llm.logits([*range(3, 27)]), np.load(path), atol=1e-3)


@pytest.mark.parametrize("rewrite", [True, False])
@each("exports/data/[os]*/expected.json")
def test_an_export(path, rewrite, folder):
    is_half = "fp16" in path.parent.name
    with LLM(shutil.copytree(path.parent, folder / "mödel"), rewrite=rewrite) as llm:
        for case in json.loads(path.read_text())["cases"]:
            ids, expected = case["prompt"], case["last_logits"]
            if is_half and not rewrite:  # On Arm, ORT also sums in fp16.
                expected = logits_from_ort(path.with_name("model.onnx"), ids)
            bound = 1e-2 if is_half and rewrite else 1e-4
            np.testing.assert_allclose(llm.logits(ids)[-1], expected, atol=bound, rtol=0)
            assert llm.generate(ids, max_tokens=24, **GREEDY).token_ids == case["greedy"]


def logits_from_ort(graph, ids):
    session, places = onnxruntime.InferenceSession(graph), np.arange(len(ids))[None]
    feeds = {"input_ids": [ids], "position_ids": places, "attention_mask": np.ones_like(places)}
    for given in session.get_inputs():
        if given.name not in feeds:
            feeds[given.name] = np.zeros((1, given.shape[1], 0, given.shape[3]), np.float16)
    return session.run(["logits"], feeds)[0][0, -1]


@pytest.mark.hub
@pytest.mark.parametrize(("precision", "bound"), [("auto", 0.02), ("int8", 0.6)])
def test_a_real_model_from_the_hub(precision, bound):
    then = json.loads(SMOL_RESULTS.read_text())
    with LLM(SMOL, precision=precision) as llm:
        assert llm.tokenize(QUESTION) == then["prompt"]
        logits = llm.logits(then["prompt"])[-1]
        reply = llm.generate(QUESTION, max_tokens=len(then["greedy"]), temperature=0)
    np.testing.assert_allclose(logits[then["likeliest"]], then["logits"], atol=bound)
    assert reply.token_ids == then["greedy"]


if __name__ == "__main__":
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    top = reference(torch.tensor([ids])).logits[0, -1].topk(20)
    whole = reference.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)
    results = {"prompt": ids, "greedy": whole[0, len(ids) :].tolist()}
    results |= {
        "likeliest": top.indices.tolist(),
        "logits": [round(x, 4) for x in top.values.tolist()],
    }
    SMOL_RESULTS.write_text(json.dumps(results) + "\n")
