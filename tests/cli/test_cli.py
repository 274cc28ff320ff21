"""The command, run as users run it. Transformers says what the text should be."""

import dataclasses
import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from checkpoints import VOCAB_SIZE, tiny_llama

from kvdecode import LLM, SamplingParams
from kvdecode.cli.options import ModelOptions, SamplingOptions

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "kvdecode"]
MARKUP = "[bold]é[/nothing]:smile:\x1b[1m\r\n"
MARKUP_ID = 3
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
ENDLESS = ["--ignore-eos", "--overflow", "shift"]


@pytest.fixture(scope="module", autouse=True)
def _cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVDECODE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PYTHONUNBUFFERED", raising=False)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_llama(folder)
    tokens = ["<unk>", "<s>", "</s>", MARKUP, *"abcdefghijklmnopqrstuvwxyz é\r\n"]
    tokens += [f"({i})" for i in range(len(tokens), VOCAB_SIZE)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def run(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": b""} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], timeout=120, **options)


def greedy(folder, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.encode(text)
    new = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    return f"{tokenizer.decode(new, skip_special_tokens=True)}\n".encode()


def assert_one_error(done, words):
    assert done.returncode == 1
    assert not done.stdout
    assert re.fullmatch(r"Error: [^\n]+\n", done.stderr.decode())
    assert words in done.stderr.decode()


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        (["the cat"], "the cat"),
        (["-"], " café\n"),
        (["hi", "--chat"], "user hi assistant"),
        (["-", "--chat", "--system", "be brief"], "system be brief user  café\n assistant"),
    ],
)
def test_text_goes_to_stdout_and_figures_to_stderr(folder, arguments, seen):
    exact = ["--max-tokens", 12, "--precision", "fp32"]
    done = run("generate", folder, *arguments, *exact, input=" café\r\n".encode())
    assert (done.returncode, done.stdout) == (0, greedy(folder, seen))
    figures = rf"[\d.]+ tokens/s \| tokens: {len(seen)} prompt, 12 new \|.* finish: length\n"
    assert re.fullmatch(figures, done.stderr.decode())


def test_sampling_options_reach_the_model(folder):
    options = "--temperature 1.5 --top-k 40 --seed 7 --max-tokens 30 --stop x --stop y"
    done = run("generate", folder, "a", *options.split())
    with LLM(folder) as llm:
        wanted = llm.generate("a", temperature=1.5, top_k=40, seed=7, max_tokens=30, stop=[*"xy"])
    assert done.stdout.decode() == wanted.text + "\n"


def test_model_text_is_written_byte_for_byte_in_any_locale(folder):
    options = ["--logit-bias", f"{MARKUP_ID}=100", "--max-tokens", 1]
    done = run("generate", folder, "a", *options, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout.decode()) == (0, MARKUP + "\n")


def test_a_built_folder_stands_alone(folder, tmp_path):
    source, built = shutil.copytree(folder, tmp_path / "source"), tmp_path / "built"
    done = run("build", source, "-o", built, "--precision", "fp32")
    assert (done.returncode, done.stdout) == (0, b"")
    shutil.rmtree(source)
    assert run("generate", built, "a", "--max-tokens", 12).stdout == greedy(folder, "a")


def test_build_keeps_the_users_files(folder, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_one_error(run("build", folder, "-o", tmp_path), "notes")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "--system", "b"], "--chat"),
        (["a", "--top-p", "2"], "top_p"),
        (["a", "--logit-bias", "7"], "ID=BIAS"),
        (["a", "--precision", "[/bold]"], "[/bold]"),
        (["abcdef", "--max-length", "4"], "6 tokens"),
        (["-"], "UTF-8"),
        (["a\udcff"], "surrogate"),
    ],
)
def test_bad_input_is_one_message(folder, arguments, words):
    assert_one_error(run("generate", folder, *arguments, input=b"a\xff"), words)


def test_a_missing_model_is_one_message(tmp_path):
    assert_one_error(run("generate", tmp_path / "absent", "a"), "absent")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_message(folder):
    with Path("/dev/full").open("wb") as full:
        assert_one_error(run("generate", folder, "a", stdout=full), "No space")


@pytest.mark.parametrize(
    ("interrupt", "status"),
    [
        (lambda child: child.send_signal(signal.SIGINT), 130),
        (lambda child: child.stdout.close(), 1),
    ],
    ids=["ctrl-c", "closed pipe"],
)
def test_an_endless_stream_ends_quietly(folder, interrupt, status):
    with subprocess.Popen(
        [*COMMAND, "generate", folder, "a", *ENDLESS],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs inherit SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            assert child.stdout.read(1)
            interrupt(child)
            _, errors = child.communicate(timeout=60)
        finally:
            child.kill()
    assert (child.returncode, errors) == (status, b"")


def test_help_imports_nothing_heavy():
    done = run("generate", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert b"--max-tokens" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "tokenizers", "huggingface_hub", "kvdecode._core"}


@pytest.mark.skipif(not any(distributions(name="kvdecode")), reason="kvdecode is not installed")
def test_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").stdout.decode() == f"kvdecode {version}\n"


@pytest.mark.parametrize(
    ("group", "target", "python_only"),
    [
        (ModelOptions, LLM, {"model", "adapters"}),
        (
            SamplingOptions,
            SamplingParams,
            {"logprobs", "prompt_logprobs", "logits_processor", "cache_salt", "adapter"},
        ),
    ],
)
def test_options_mirror_the_python_arguments_and_are_documented(group, target, python_only):
    arguments = inspect.signature(target).parameters
    defaults = {
        name: arguments[name].default for name in arguments.keys() - python_only - {"unknown"}
    }
    assert dataclasses.asdict(group()) == defaults
    page = (ROOT / "docs" / "cli.md").read_text()
    assert [name for name in defaults if f"{name.replace('_', '-')}`" not in page] == []
