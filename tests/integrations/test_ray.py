"""Ray Data and Ray Serve. What needs a running Ray is in on_ray.py."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from kvdecode import RequestError, SamplingParams
from kvdecode.integrations import ray_actors, ray_data, ray_serve

# Ray looks for outside addresses when it starts, so it gets a network with only loopback. With
# process ids of its own too, nothing that it starts can outlive the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def test_on_a_local_ray(writer):
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        give_up = pytest.fail if os.environ.get("KVDECODE_TEST_RAY") == "1" else pytest.skip
        give_up(f"Ray cannot be given its own network: {getattr(error, 'stderr', error)}")
    command = [sys.executable, "-m", "pytest", "--noconftest", "--durations=5"]
    command += ["--disable-warnings", Path(__file__).with_name("on_ray.py")]
    environment = os.environ | {"KVDECODE_TEST_MODEL": str(writer), "PYTEST_ADDOPTS": ""}
    subprocess.run([*ISOLATED, *command], env=environment, check=True, timeout=900)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"concurrency": 0}, "a number of engines"),
        ({"concurrency": (3, 2)}, "a number of engines"),
        ({"concurrency": "12"}, "a number of engines"),
        ({"num_cpus": -1}, "num_cpus must be"),
        ({"num_gpus": "one"}, "num_gpus must be"),
        ({"num_gpus": 2}, "An engine runs on one GPU"),
        ({"num_gpus": 0.5}, "need kv_memory"),
        ({"dtype": "int8"}, "no option 'dtype'.*precision"),
    ],
)
def test_mistakes_are_refused_before_any_actor_starts(arguments, message):
    with pytest.raises(RequestError, match=message):
        ray_data.generate(None, "model", **arguments)
    with pytest.raises(RequestError, match=message):
        ray_serve.application("model", **arguments)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["text"], "no column 'prompt'. Set prompt_column to one of: text"),
        (["prompt"], "no column 'own'. Set params_column"),
        (["prompt", "own", "completion_text"], "Set another prefix"),
    ],
)
def test_wrong_columns_fail_the_job_rather_than_each_row(llm, monkeypatch, columns, message):
    monkeypatch.setattr(ray_actors, "load", lambda *_: llm)
    actor = ray_data.Generate("model", {}, SamplingParams(), "prompt", "own", "completion_")
    with pytest.raises(RequestError, match=message):
        actor(pa.table({name: ["Once"] for name in columns}))


def test_a_range_of_replicas_scales_with_the_batch():
    arguments = {"model": "7", "concurrency": "[1, 3]", "max_batch": "16", "num_gpus": "1"}
    arguments["ray_options"] = {"ray_actor_options": {"resources": {"disk": 1}}}
    deployment = ray_serve.build(arguments)._bound_deployment
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas) == (1, 3)
    assert scaling.target_ongoing_requests == 8
    assert deployment.ray_actor_options == {"num_cpus": 1, "num_gpus": 1, "resources": {"disk": 1}}
    own = ray_serve.application("model", ray_options={"autoscaling_config": {"max_replicas": 9}})
    assert own._bound_deployment._deployment_config.autoscaling_config.max_replicas == 9
    with pytest.raises(RequestError, match="model=MODEL"):
        ray_serve.build({})


@pytest.mark.parametrize("module", ["ray_data", "ray_serve"])
def test_a_missing_extra_says_what_to_install(module):
    program = (
        "import sys; sys.modules['ray'] = None\n"
        f"try: import kvdecode.integrations.{module}\n"
        "except ImportError as error: print(error)"
    )
    message = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert message.endswith('Run: pip install "kvdecode[ray]"\n')
