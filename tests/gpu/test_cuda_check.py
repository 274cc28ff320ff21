"""The stand-in for CUDA's runtime computes nothing, which the check at first use must notice."""

from test_cuda_calls import pytestmark, trace  # noqa: F401


def test_each_failed_runner_is_freed_and_the_cpu_takes_over(trace, models):  # noqa: F811
    script = "assert LLM(sys.argv[2], kv_memory='32MiB', max_batch=4).stats().device == 'cpu'"
    phases, errors = trace(script, models["llama"], KVDECODE_CHECK="1")
    assert "cuda:0 does not compute" in errors
    assert "without fused operators; in the shared form; in bf16" in errors
    held = most = 0
    for call in phases["load"]:
        held += {"malloc": 1, "free": -1}.get(call.name, 0) * call.amount
        most = max(most, held)
    assert held == 0
    assert most < 64 << 20
