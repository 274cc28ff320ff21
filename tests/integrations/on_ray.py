"""Tests on one local Ray. test_ray.py runs this file, in a network that has only loopback."""

import fcntl
import os
import signal
import socket
import struct
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import Request, urlopen

import openai
import psutil
import pyarrow as pa
import pytest
import ray
from ray import serve

from kvdecode import LLM, DeviceError, SamplingParams
from kvdecode.integrations import ray_actors, ray_data, ray_serve

MODEL = os.environ["KVDECODE_TEST_MODEL"]
URL = "http://127.0.0.1:8000/llm"
KEY = "12345"


@pytest.fixture(scope="module", autouse=True)
def logs():
    """Starts Ray, and gives the folder of its logs."""
    is_new = not any(interface.isup for interface in psutil.net_if_stats().values())
    assert is_new, "Ray needs a network of its own. Run test_ray.py, which makes one."
    with socket.socket() as control:
        set_flags, up = 0x8914, 1
        fcntl.ioctl(control, set_flags, struct.pack("16sh22x", b"lo", up))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["no_proxy"] = "*"
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        ray.init(
            "local",
            num_cpus=4,
            num_gpus=1,
            object_store_memory=200 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            _system_config={
                "enable_worker_prestart": False,
                "prestart_worker_first_driver": False,
                # At Ray's own low priority, a busy machine starves its actors until they time out.
                "worker_niceness": 0,
            },
        )
        yield Path(folder, "session_latest", "logs")
        ray.shutdown()


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, device="cpu", threads=1) as llm:
        yield llm


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_an_engine_takes_what_ray_gave_it():
    @ray.remote
    def load(**loading):
        with ray_actors.load(MODEL, loading) as llm:
            return llm.stats().device, llm.stats().threads

    assert ray.get(load.options(num_cpus=3).remote()) == ("cpu", 3)
    assert ray.get(load.options(num_cpus=3).remote(threads=2)) == ("cpu", 2)
    assert ray.get(load.options(num_cpus=0.5).remote()) == ("cpu", 1)
    try:  # Ray was told of a GPU that the machine may lack.
        assert ray.get(load.options(num_gpus=1).remote()) == ("cuda:0", 1)
    except DeviceError as error:
        assert "'cuda' cannot be used" in str(error)


def test_no_row_is_lost_or_doubled_when_a_worker_is_killed(llm, tmp_path):
    rows = [{"id": i, "chat": [{"role": "user", "content": f"Row {i}"}]} for i in range(96)]
    for row in rows:
        row["own"] = {"seed": row["id"]} if row["id"] % 2 else {"max_tokens": 3}
    rows[1]["chat"][0]["name"] = "Ann"  # Arrow gives every other message a null name.
    bad = {2: "is null", 3: "temperature must be", 4: "PromptTooLongError"}
    rows[2]["chat"], rows[3]["own"] = None, {"temperature": -1.0}
    rows[4]["chat"][0]["content"] = "~" * 600
    fatal = llm.tokenize(rows[77]["chat"])

    def die_once(ids, _logits):
        """After both workers have begun, in the middle of a row, of a batch and of a block."""
        (tmp_path / f"worker-{os.getpid()}").touch()
        while len(list(tmp_path.glob("worker-*"))) < 2:
            time.sleep(0.05)
        if ids[:-1] == fatal:
            with suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    params = SamplingParams(max_tokens=8, min_tokens=3, temperature=1, seed=0, logprobs=1)
    table = pa.Table.from_pylist(rows)
    done = ray_data.generate(
        ray.data.from_arrow([table.slice(start, 16) for start in range(0, len(rows), 16)]),
        MODEL,
        replace(params, logits_processor=die_once),
        prompt_column="chat",
        params_column="own",
        concurrency=2,
        batch_size=8,
    ).take_all()

    assert (tmp_path / "killed").exists()
    done.sort(key=lambda row: row["id"])
    assert [row["id"] for row in done] == list(range(len(rows)))
    for row, found in zip(rows, done, strict=True):
        if row["id"] in bad:
            assert found["completion_finish_reason"] == "error"
            assert bad[row["id"]] in found["completion_error"]
            continue
        alone = llm.generate(row["chat"], params, **row["own"])
        for name in ("text", "token_ids", "prompt_tokens", "finish_reason", "error"):
            assert found[f"completion_{name}"] == getattr(alone, name)
        logprobs = [entry["logprob"] for entry in found["completion_logprobs"]]
        assert logprobs == pytest.approx([entry.logprob for entry in alone.logprobs])


@pytest.fixture(scope="module")
def client():
    """Of two replicas, with the arguments as `serve run` gives them."""
    os.environ["KVDECODE_API_KEY"] = KEY
    arguments = {"model": MODEL, "concurrency": "2", "num_cpus": "2", "max_batch": "4"}
    arguments |= {"max_queue": "1000", "ray_options": '{"health_check_period_s": 1}'}
    serve.run(ray_serve.build(arguments), route_prefix="/llm")
    with openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def replicas():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "ray::ServeReplica" in "".join(process.cmdline()):
                found.append(process)
    return found


def test_replicas_serve_the_same_app(client, llm, logs):
    messages = [{"role": "user", "content": "Hello"}]
    answer = client.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=8, temperature=0
    )
    assert answer.choices[0].message.content == llm.generate(messages, max_tokens=8).text
    with pytest.raises(openai.BadRequestError, match="tokens"):
        client.completions.create(model=MODEL, prompt="~" * 600)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert urlopen(f"{URL}/health").status == 200
    written = [path.read_text() for path in logs.glob("worker-*.err")]
    loaded = [text for text in written if "ServeReplica" in text and "Loaded" in text]
    assert ["device=cpu, threads=2" in text for text in loaded] == [True, True]


def test_replicas_keep_their_clients_prompts_apart(client):
    def cached(cookie):
        ask = {"prompt": [7] * 100, "max_tokens": 1, "extra_headers": {"Cookie": cookie}}
        usage = client.completions.create(model=MODEL, **ask).usage
        return usage.prompt_tokens_details.cached_tokens

    assert any([cached("id=ann") for _ in range(3)])  # noqa: C419 (two replicas get three requests)
    assert not any(cached(f"id={other}") for other in range(8))


def metrics():
    """Those of whichever replica answers."""
    with urlopen(Request(f"{URL}/metrics", headers={"Authorization": f"Bearer {KEY}"})) as answer:
        lines = [line.rsplit(maxsplit=1) for line in answer.read().decode().splitlines()]
    return Counter({name: float(value) for name, value in lines if not name.startswith("#")})


def test_ray_fills_the_queues_and_passes_on_that_a_client_left(client):
    ask = {"prompt": "Once", "n": 16, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    with ExitStack() as streams, ThreadPoolExecutor(24) as clients:
        opening = [
            clients.submit(client.completions.create, model=MODEL, stream=True, **ask)
            for _ in range(24)
        ]
        for stream in opening:
            streams.enter_context(stream.result())
    # By default, Ray would give a replica only five requests at once.
    wait_for(lambda: metrics()['kvdecode_sequences_total{finish_reason="cancelled"}'] > 5 * 16)


def test_no_answer_is_wrong_or_cut_short_when_a_replica_is_killed(client, llm):
    """The requests that it held fail visibly, so a client that tries again gets each just once."""
    prompts = [f"Row {i}" for i in range(16)]
    alone = [done.text for done in llm.generate_batch(prompts, max_tokens=400, ignore_eos=True)]
    failures = []

    def begin(prompt):
        settings = {"max_tokens": 400, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return client.completions.create(model=MODEL, prompt=prompt, stream=True, **settings)

    def finish(prompt, stream):
        while True:
            try:
                return "".join(chunk.choices[0].text for chunk in stream or begin(prompt))
            except (openai.APIConnectionError, openai.InternalServerError) as error:
                stream = None
                failures.append(error)
                assert len(failures) < 1000

    # Ray chooses who gets a request, so a kill can find a replica idle. Then it takes another.
    for _ in range(5):
        before = replicas()
        with ThreadPoolExecutor(len(prompts)) as clients:
            streams = list(clients.map(begin, prompts))
            before[0].kill()  # before any reading, which is slower than the replicas
            assert list(clients.map(finish, prompts, streams)) == alone
        wait_for(lambda before=before: set(replicas()) - set(before))
        if failures:
            break
        wait_for(lambda: serve.status().applications["default"].status == "RUNNING")
    assert failures
