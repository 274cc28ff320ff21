"""An export with LongRoPE that is not rewritten gives what ONNX Runtime gives on the whole ids."""

from pathlib import Path

import numpy as np
import pytest
from fused import original_logits, write
from onnx.parser import parse_graph
from rewrites import Editor, ids

from kvdecode import LLM, SamplingParams

SHORT = 530  # beyond the first chunk of a prompt


@pytest.fixture(scope="module", params=[True, False], ids=["packed", "with position_ids"])
def folder(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("export"), switch=SHORT, length=700, packed=request.param)


def as_it_is(folder, **options):
    return LLM(folder, device="cpu", threads=1, rewrite=False, **options)


def assert_fresh(llm, folder, prompts):
    seen = [[] for _ in prompts]
    params = [
        SamplingParams(max_tokens=4, logits_processor=lambda _, row, s=s: s.append(row.copy()))
        for s in seen
    ]
    completions = llm.generate_batch(prompts, params)
    for prompt, done, rows in zip(prompts, completions, seen, strict=True):
        expected = [original_logits(folder, prompt + done.token_ids[:i])[-1] for i in range(4)]
        np.testing.assert_allclose(rows, expected, atol=2e-4, rtol=0)
    return completions


def test_chunks_and_prefixes_keep_to_their_side(folder):
    with as_it_is(folder) as llm:
        runs = [assert_fresh(llm, folder, [ids(700)[:n]])[0] for n in (70, 600, 100, 620)]
    assert [done.cached_tokens for done in runs] == [0, 0, 64, 576]


def test_sequences_of_both_kinds_together_and_one_that_crosses(folder):
    with as_it_is(folder) as llm:
        assert_fresh(llm, folder, [ids(9), ids(SHORT + 9, 1), ids(SHORT - 1, 2)])


def test_short_sequences_share_a_batch(folder):
    with as_it_is(folder, max_length=SHORT) as llm:
        assert llm._loop.runner.signature.batches
        assert_fresh(llm, folder, [ids(9), ids(80, 1)])


def test_a_length_that_is_read_off_the_cache(tmp_path):
    """A buffer that is both past and present has its full size, however short the sequence."""
    folder = write(tmp_path, switch=SHORT, length=700)
    text = """held = Shape<start=2, end=3>("past_key_values.0.key")
        new = Shape<start=1>(input_ids) total = Add(held, new)"""
    with Editor(folder) as editor:
        editor.nodes("Greater")[0].input[0] = "total"
        for place, node in enumerate(parse_graph(f"g () => () {{ {text} }}").node):
            editor.graph.node.insert(place, node)
    with as_it_is(folder) as llm:
        assert_fresh(llm, folder, [ids(9), ids(SHORT - 1, 2)])


def test_the_graph_that_onnxruntime_genai_writes():
    """It switches at 160. Fed in two turns, it must give what it gives at once."""
    folder, tokens = Path(__file__).parents[1] / "data" / "genai-phi4-longrope", ids(170)
    expected = original_logits(folder, tokens, exact=False)[-1]
    with as_it_is(folder) as llm, llm.context() as context:
        context.append(tokens[:150])
        context.logits()
        context.append(tokens[150:])
        np.testing.assert_allclose(context.logits(), expected, atol=2e-3, rtol=0)
