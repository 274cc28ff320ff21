"""kvdecode beside other libraries, and in child processes."""

import json
import subprocess
import sys
import textwrap

import pytest

from kvdecode import LLM

PROMPT = [5, 6, 7] * 20
START = f"""
import json, sys

def load():
    from kvdecode import LLM
    return LLM(sys.argv[1], threads=2)

def answer(llm):
    return llm.generate({PROMPT}, max_tokens=8, ignore_eos=True).token_ids
"""
OTHERS = """
import numpy, onnx.parser, onnxruntime, torch

graph = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> twice (float[2] x) => (float[2] y) { y = Add(x, x) }'
).SerializeToString()
session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])

def others_work():
    assert session.run(None, {"x": numpy.float32([1, 2])})[0].tolist() == [2, 4]
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).min() == 300
"""


@pytest.fixture(scope="module")
def expected(llama):
    with LLM(llama[0]) as llm:
        return llm.generate(PROMPT, max_tokens=8, ignore_eos=True).token_ids


@pytest.fixture
def run(llama, tmp_path):
    def printed(*parts):
        script = tmp_path / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, [START, *parts])))
        done = subprocess.run(
            [sys.executable, script, llama[0]], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return printed


@pytest.mark.parametrize("first", ["kvdecode", "others"])
def test_it_shares_a_process_with_torch_and_onnxruntime(run, expected, first):
    imports = ["llm = load()", OTHERS][:: 1 if first == "kvdecode" else -1]
    turns = """
        for _ in range(2):
            others_work()
            print(answer(llm))
        llm.close()
        others_work()
    """
    assert run(*imports, turns) == [expected] * 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_load_models_while_their_parent_has_one(run, expected, method):
    code = f"""
        import multiprocessing

        def child(_):
            return answer(load())

        if __name__ == "__main__":
            llm = load()
            print(answer(llm), flush=True)
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                print(*pool.map(child, range(2)), sep="\\n")
            print(answer(llm))
    """
    assert run(code) == [expected] * 4


def test_a_forked_child_can_use_and_close_its_parents_model(run, expected):
    code = """
        import os

        llm = load()
        print(answer(llm), flush=True)
        if not os.fork():
            print(answer(llm), flush=True)
            llm.close()
            sys.exit()
        assert os.wait()[1] == 0
        print(answer(llm))
    """
    assert run(code) == [expected] * 3


def test_importing_and_asking_for_help_load_nothing_heavy(run):
    code = """
        import contextlib, io, kvdecode, kvdecode.cli

        sys.argv[1:] = ["--help"]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as text:
            kvdecode.cli.main()
        assert "generate" in text.getvalue()
        print(json.dumps(list(sys.modules)))
    """
    heavy = {"numpy", "onnx", "tokenizers", "huggingface_hub", "jinja2", "rich", "kvdecode._core"}
    assert not heavy & set(*run(code))
