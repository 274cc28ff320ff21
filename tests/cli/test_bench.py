"""`kvdecode bench`. No figure is held to a speed: the arithmetic runs on a clock that we move."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import tiny

from kvdecode import RequestError, _core
from kvdecode.cli.bench import measure
from kvdecode.cli.options import ModelOptions
from kvdecode.runtime.bandwidth import arithmetic_of

EXPORTS = Path(__file__).parents[1] / "exports" / "data"


def bench(*arguments):
    command = [sys.executable, "-m", "kvdecode", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("batch", [1, 3])
def test_figures_when_each_step_takes_a_second(llama, monkeypatch, batch):
    options = ModelOptions(device="cpu", prefix_cache=False)
    footprint = measure.ModelSizes.of(str(llama[0]), options)
    with options.load(str(llama[0])) as llm:
        monkeypatch.setattr(measure, "perf_counter", lambda: llm.stats().steps)
        figures = measure.measure(llm, footprint, batch, context=10, tokens=4)
        assert (llm.engine.pending, llm.stats().pages_used) == (0, 0)
    assert figures.prompt_tokens_per_second == 10 * batch
    assert figures.decode_tokens_per_second == batch
    assert figures.first_token_ms == figures.inter_token_p50_ms == 1000
    kv = batch * footprint.token_bytes * (11 + 12 + 13 + 14) / 4
    assert figures.decode_gb_per_second * 1e9 == pytest.approx(footprint.weight_bytes + kv)


def test_work_is_that_of_the_matrices_that_a_token_uses(tmp_path):
    model = tiny("mixtral", tmp_path)
    config, sizes = model.config, {n: p.numel() for n, p in model.named_parameters() if p.ndim > 1}
    chosen = config.num_experts_per_tok / config.num_local_experts
    blocks = sum(
        size * (chosen if "experts" in name else 1)
        for name, size in sizes.items()
        if ".layers." in name
    )
    footprint = measure.ModelSizes.of(str(tmp_path), ModelOptions(device="cpu"))
    assert footprint.prompt_work == pytest.approx(blocks)
    assert footprint.decode_work == pytest.approx(blocks + config.vocab_size * config.hidden_size)


def test_recurrent_state_is_read_and_written_for_each_sequence(tmp_path, monkeypatch):
    config = tiny("lfm2", tmp_path).config
    options = ModelOptions(device="cpu", prefix_cache=False)
    footprint = measure.ModelSizes.of(str(tmp_path), options)
    floats = config.layer_types.count("conv") * (config.conv_L_cache - 1) * config.hidden_size
    assert footprint.state_bytes == 2 * 4 * floats
    with options.load(str(tmp_path)) as llm:
        monkeypatch.setattr(measure, "perf_counter", lambda: llm.stats().steps)
        figures = measure.measure(llm, footprint, batch=3, context=10, tokens=1)
    each = 11 * footprint.token_bytes + footprint.state_bytes
    assert figures.decode_gb_per_second * 1e9 == pytest.approx(footprint.weight_bytes + 3 * each)


def test_prompts_that_take_several_steps_stay_out_of_decoding(llama, monkeypatch):
    options = ModelOptions(device="cpu", prefix_cache=False)
    footprint = measure.ModelSizes.of(str(llama[0]), options)
    with options.load(str(llama[0])) as llm:
        footprint.limits.step_tokens = llm._loop.runner.limits.step_tokens = 4
        monkeypatch.setattr(measure, "perf_counter", lambda: llm.stats().steps)
        figures = measure.measure(llm, footprint, batch=3, context=12, tokens=4)
    assert figures.prompt_tokens_per_second == 4
    assert figures.first_token_ms == 6000
    assert figures.decode_tokens_per_second == 3


def test_a_table_and_a_plot(llama, tmp_path):
    plot = tmp_path / "speed.png"
    done = bench(llama[0], "--batch", "2,1", "--context", "4,99999", "--tokens", 2, "--plot", plot)
    assert done.returncode == 0, done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()[-2:]] == [["1", "4"], ["2", "4"]]
    assert done.stderr.count("at context 99999") == 2
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.iterdir()) == [plot]


def test_an_export_as_json():
    folder = EXPORTS / "genai-phi3-int4"
    options = "--batch", 2, "--context", 4, "--tokens", 2, "--device", "cpu", "--json"
    facts = json.loads(bench(folder, *options, "--no-rewrite").stdout, parse_constant=pytest.fail)
    assert facts["weight_bytes"] == sum(f.stat().st_size for f in folder.glob("model.onnx*"))
    rewritten = json.loads(bench(folder, *options).stdout)
    assert rewritten["weight_bytes"] < facts["weight_bytes"] / 2, "a step reads no embedding table"
    (row,) = rewritten["rows"]
    sizes, peak = measure.ModelSizes.of(str(folder), ModelOptions()), 1e9 * rewritten["peak_gops"]
    for phase, work in [("prompt", sizes.prompt_work), ("decode", sizes.decode_work)]:
        operations = 2 * work * row[f"{phase}_tokens_per_second"]
        assert row[f"{phase}_peak_share"] == pytest.approx(operations / peak)
    assert rewritten["arithmetic"] == "int8"
    (row,) = facts["rows"]
    assert row["prompt_peak_share"] is row["decode_peak_share"] is None
    share = row["decode_gb_per_second"] / facts["bandwidth_gb_per_second"]
    assert row["bandwidth_share"] == pytest.approx(share)
    if sys.platform == "linux":
        assert 0 < row["peak_memory_bytes"] < 1 << 30, "the bandwidth test's buffer must not count"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "1,,2"], "--batch takes whole numbers"),
        (["--context", "0"], "--context takes whole numbers"),
        (["--plot", "speed.txt"], "Name a .png"),
        (["--batch", "3", "--context", "4", "--max-batch", "2"], "max_batch is 2"),
    ],
)
def test_bad_options(llama, arguments, message):
    done = bench(llama[0], *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_the_peak_is_that_of_the_weights_as_they_were_packed(llama, isa):
    def arithmetic(folder, **options):
        sizes = measure.ModelSizes.of(str(folder), ModelOptions(device="cpu", **options))
        return arithmetic_of("fp16", sizes.words)

    assert arithmetic(llama[0], precision="fp16") == ("int16" if _core.has_fast_words() else "fp32")
    assert arithmetic(llama[0], precision="fp16", kv_dtype="fp32") == "fp32"
    assert arithmetic(EXPORTS / "optimum-llama-fp16") == "fp32"
    assert arithmetic(EXPORTS / "optimum-llama-fp16", rewrite=False) == "fp32"


@pytest.mark.parametrize("arithmetic", ["fp32", "int16", "int8"])
def test_the_peak_is_of_work_that_was_really_done(isa, arithmetic):
    """No core makes a thousand products in a cycle, but a loop that was optimised away would."""
    assert 0 < _core.arithmetic_peak(1, arithmetic) < 2e12
    with pytest.raises(RequestError, match="at least one thread"):
        _core.arithmetic_peak(0, arithmetic)


def test_bandwidth_with_more_threads_than_lines_or_none():
    assert _core.read_bandwidth(3, 0) > 0
    with pytest.raises(RequestError, match="at least one thread"):
        _core.read_bandwidth(0, 1 << 20)
