"""The examples in the docs run as written, in a folder where the names they use are tiny models.

.ci/installs runs the README's with the real model.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from checkpoints import add_tokenizer, tiny_gpt2, tiny_llama
from peft_adapters import edit_settings, tune

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a cluster, a data set or an NVIDIA GPU. Other tests make the same calls.
NOT_RUN = re.compile(r"import (ray|serve|lm_eval)\b|kvdecode eval|--device cuda")
LIBRARY = "from kvdecode import LLM\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    models = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_llama, "openai-community/gpt2": tiny_gpt2}
    for name, make in models.items():
        model = make(folder / name)
        add_tokenizer(folder / name)
        if make is tiny_llama:
            tune(model, folder / "my-lora")
            edit_settings(folder / "my-lora", base_model_name_or_path=str(folder / name))
    for name in ("gpt2-onnx", "exports/gpt2", "path/to"):
        export = shutil.copytree(ROOT / "tests/exports/data/optimum-merged-gpt2", folder / name)
        (export / "decoder_model_merged.onnx").rename(export / "model.onnx")
    (folder / "notes.txt").write_text("The cat sat on the mat.\n")
    (folder / "questions.txt").write_text("Who sat?\nWho watched?\n")
    (folder / "prompts.jsonl").write_text('{"prompt": "The cat"}\n')
    (folder / "reviews.csv").write_text("id,review\n1,The cat sat\n")
    (folder / "cat.json").write_text(json.dumps({"enum": ["tabby", "ginger"]}))
    return folder


def examples(page):
    """Each of its commands, then its Python as one program."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line for kind, text in blocks if kind == "sh" for line in text.splitlines()]
    commands = [line for line in lines if re.search(r"(^|\| )kvdecode ", line)]
    code = [text for kind, text in blocks if kind == "python" and not NOT_RUN.search(text)]
    return [line for line in commands if not NOT_RUN.search(line)], "".join(code)


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_the_examples_run(page, home):
    commands, code = examples(page)
    options = {"cwd": home, "env": os.environ | {"HF_HUB_OFFLINE": "1"}, "text": True}
    define = f'kvdecode() {{ exec {shlex.quote(sys.executable)} -m kvdecode "$@"; }}\n'

    def run(*command):
        done = subprocess.run(command, input="Hello\n", capture_output=True, timeout=300, **options)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"

    with ExitStack() as servers:
        for command in commands:
            if not command.startswith("kvdecode serve"):
                run("bash", "-c", define + command)
                continue
            on_a_free_port = ["bash", "-c", f"{define}{command} --port 0"]
            server = subprocess.Popen(on_a_free_port, stderr=subprocess.PIPE, **options)
            servers.enter_context(server)
            servers.callback(server.kill)
            started = next(line for line in server.stderr if "Serving on" in line)
            code = code.replace("http://127.0.0.1:8000", started.split()[-1])
        assert ":8000" not in code
        run(sys.executable, "-c", LIBRARY + code)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
