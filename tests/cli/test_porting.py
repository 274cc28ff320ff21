"""What someone meets who brings a script for transformers, vLLM or onnxruntime-genai."""

import copy
import inspect
import pickle
import re
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvdecode import LLM, RequestError, SamplingParams, cli
from kvdecode.params import CHAT_KEYWORDS
from kvdecode.porting import OUR_NAMES


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("max_new_tokens", "Use max_tokens"),
        ("max_length", "Use max_tokens, which counts only new"),
        ("do_sample", "temperature"),
        ("num_beams", "beam_search"),
        ("num_return_sequences", "generate_many"),
        ("n", "generate_many"),
        ("dtype", r"Give precision to LLM\("),
        ("sampling_params", r"llm.generate\(prompt, params="),
        ("chat_template_kwargs", r"llm.generate\(prompt, template_args="),
        ("temprature", "Did you mean temperature"),
    ],
)
def test_a_requests_argument(llm, name, cure):
    for call in (
        SamplingParams,
        lambda **it: llm.generate("a", **it),
        lambda **it: llm.generate_batch(["a"], SamplingParams(), **it),
    ):
        with pytest.raises(RequestError, match=f"no parameter '{name}'.*{cure}"):
            call(**{name: 1})


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("dtype", "Use precision"),
        ("max_model_len", "Use max_length"),
        ("trust_remote_code", "Leave it out"),
        ("max_new_tokens", r"Give max_tokens to generate\("),
        ("seed", r"Give seed to generate\("),
    ],
)
def test_a_models_argument(name, cure):
    with pytest.raises(RequestError, match=f"no parameter '{name}'.*{cure}"):
        LLM("nowhere/nothing", **{name: 1})


@pytest.mark.parametrize(
    ("flag", "cure"),
    [
        ("--max-new-tokens=5", "Use --max-tokens"),
        ("--dtype", "Use --precision"),
        ("--max_model_len", "Use --max-length"),
        ("--num-beams", "In Python: Call llm.beam_search"),
        ("--nonsense", "No such option"),
    ],
)
def test_an_option(flag, cure):
    result = CliRunner().invoke(cli._app, ["generate", "model", "prompt", flag])
    assert (result.exit_code, cure in result.output) == (2, True), result.output


def test_each_name_that_is_advised_exists_and_the_manual_agrees():
    ours = {*inspect.signature(LLM).parameters, *CHAT_KEYWORDS, "params"}
    ours |= {field.name for field in fields(SamplingParams)}
    assert set(OUR_NAMES.values()) <= ours - OUR_NAMES.keys()
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    rows = [line for line in page.partition("## Porting")[2].splitlines() if line.startswith("| ")]
    pairs = [
        (row, name) for row in rows for name in re.findall(r"`(\w+)`", row) if name in OUR_NAMES
    ]
    assert len(pairs) > 10
    assert all(f"`{OUR_NAMES[name]}`" in row for row, name in pairs)


@pytest.mark.parametrize("prompts", [["a", "b"], [[1, 2]], [[{"role": "user", "content": "a"}]]])
def test_a_list_of_prompts(llm, prompts):
    with pytest.raises(RequestError, match="generate_batch"):
        llm.generate(prompts)


def test_params_can_still_be_copied():
    params = SamplingParams(max_tokens=3)
    assert copy.deepcopy(params) == pickle.loads(pickle.dumps(params)) == params


def test_a_chat_model_that_ends_bare_text_at_once_is_explained(llm, talker, recwarn):
    ends = {"logit_bias": {2: 100}}
    llm.generate([{"role": "user", "content": "Why?"}], **ends)
    llm.generate("Why?", max_tokens=0)
    assert not recwarn
    with pytest.warns(UserWarning, match='chat model.*"role": "user"'):
        llm.generate("Why?", **ends)
    with pytest.warns(UserWarning, match="chat model"):
        llm.beam_search("Why?", 2, max_tokens=2, length_penalty=0, **ends)
    command = ["generate", str(talker), "Why?", "--logit-bias", "2=100"]
    assert "Add --chat" in CliRunner().invoke(cli._app, command).stderr
    assert "Add --chat" not in CliRunner().invoke(cli._app, [*command, "--chat"]).stderr
