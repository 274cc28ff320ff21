"""`kvdecode inspect`, against what each model's own files say."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import tiny_llama

EXPORTS = Path(__file__).parents[1] / "exports" / "data"


def inspect(*arguments):
    command = [sys.executable, "-m", "kvdecode", "inspect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def facts(*arguments):
    return json.loads(inspect(*arguments, "--json").stdout, parse_constant=pytest.fail)


def test_a_checkpoint(tmp_path):
    folder = tmp_path / "model"
    config = tiny_llama(folder, head_dim=32).config  # a size that the kernels do not pad
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    found = facts(folder, "--kv-dtype", "fp16", "--precision", "int8", "--max-length", 40)
    assert (found["runner"], found["precision"], found["contract"]) == ("paged", "int8", None)
    assert (found["kv_bytes_per_token"], found["max_length"]) == (2 * values, 40)
    assert "per token in fp32" in inspect(folder).stdout


def test_a_variant_of_an_export():
    config = json.loads((EXPORTS / "genai-phi3-int4/genai_config.json").read_text())["model"]
    layers, heads, head = (
        config["decoder"][key] for key in ("num_hidden_layers", "num_key_value_heads", "head_size")
    )
    found = facts(EXPORTS, "--variant", "genai-phi3-int4", "--no-rewrite")
    assert (found["runner"], found["precision"]) == ("shared", "int4")
    assert found["kv_bytes_per_token"] == 2 * layers * heads * head * 4
    assert len(found["contract"]["caches"]) == 2 * layers
    assert {"layout", "call", "states", "max_length", "switch", "batches"} <= {*found["contract"]}
    assert found["eos_ids"] == [config["eos_token_id"]]


def test_whether_an_export_is_rewritten_and_why():
    found = facts(EXPORTS / "genai-phi3-int4", "--device", "cpu")
    assert (found["runner"], found["contract"], len(found["files"])) == ("paged", None, 2)
    assert found["notes"][0].startswith("Rewritten. In int4, a probe showed a KL divergence of")
    text = inspect(EXPORTS / "static-cache", "--device", "cpu").stdout
    assert "Not rewritten: it has no cache that grows." in text


def test_repairs_are_listed_in_both_forms():
    graph = EXPORTS / "stacked-kv-misdeclared/model.onnx"
    repairs, text = facts(graph)["repairs"], inspect(graph).stdout
    assert repairs
    assert all(repair in text for repair in repairs)


def test_the_axes_of_each_kind_of_cache():
    text = inspect(EXPORTS / "optimum1-bloom").stdout
    assert "0.key: float32 [batch*4, 16, past], and 1 more" in text
    assert "0.value: float32 [batch*4, past, 16], and 1 more" in text


def test_an_error_is_one_line(tmp_path):
    (tmp_path / "model.onnx").touch()
    done = inspect(tmp_path, "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"Error: {tmp_path / 'model.onnx'} is empty")
    assert done.stderr.count("\n") == 1
