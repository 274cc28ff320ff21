"""The process outlives files that change under it, forks, and models that are too big."""

import json
import math
import re
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import add_tokenizer
from test_process import command, output_of

from kvdecode import LLM, ModelError
from kvdecode.graphs.manifest import WEIGHTS_FILE
from kvdecode.models import describe

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGBUS")
EXPORT = Path(__file__).parents[1] / "exports/data/genai03-phi3-mha"
OPEN = """
import glob, shutil, threading
from kvdecode import KVDecodeError
llm = LLM(folder, rewrite=False, threads=2, prefix_cache=False)
cache = os.environ["KVDECODE_CACHE"]
(path,) = glob.glob(folder + "/*.data") or glob.glob(cache + "/*/weights.bin")
data = open(path, "rb").read()
def answer():
    try:
        return llm.generate([5, 6, 7], max_tokens=6, ignore_eos=True).token_ids
    except KVDecodeError as error:
        return "overwritten" if "was overwritten" in str(error) else repr(error)
right = answer()
def write(content, mode="wb"):
    with open(path, mode) as file:
        file.write(content)
"""


@pytest.fixture(params=["export", "built"])
def mapped(request, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(EXPORT if request.param == "export" else llama[0], tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        "write(b'')",
        "write(b''); answer(); write(data)",
        "was = os.stat(path); write(data[::-1], 'r+b'); os.utime(path, ns=(0, was.st_mtime_ns))",
        "s = os.stat(path); write(data[:5000]+b'?', 'r+b'); os.utime(path, ns=(0, s.st_mtime_ns))",
        "os.rename(path, path := path + '.moved'); write(b'')",
        "os.link(path, path + '2'); os.remove(path); path += '2'; write(data[::-1], 'r+b')",
        "import faulthandler; faulthandler.enable(); write(b'')",
    ],
    ids=["emptied", "refilled", "in place", "one byte", "moved", "linked", "another handler"],
)
def test_overwritten_weights_are_an_error_from_then_on(mapped, change):
    code = f"{OPEN}\n{change}\nprint(answer(), answer())\nllm.close()"
    assert output_of(code, mapped) == ["overwritten"] * 2


def test_weights_may_be_linked_renamed_over_and_deleted(mapped):
    changes = """
for change in [
    lambda: os.chmod(path, 0o600),
    lambda: os.utime(path),
    lambda: write(data),
    lambda: os.link(path, path + ".link"),
    lambda: (open(path + ".new", "w").close(), os.rename(path + ".new", path)),
    lambda: os.remove(path),
]:
    change()
    print(answer() == right)
"""
    assert output_of(OPEN + changes, mapped) == ["True"] * 6


def test_weights_emptied_again_and_again_during_loads_kill_nothing(tmp_path):
    code = """
        import threading, time
        from kvdecode import ModelError
        path = folder + "/model.onnx.data"
        data = open(path, "rb").read()
        def save(pause):
            time.sleep(pause)
            open(path, "wb").close()
        for attempt in range(12):
            open(path, "wb").write(data[:-1] + bytes([attempt]))
            saver = threading.Thread(target=save, args=[0.004 * attempt**2])
            saver.start()
            try:
                LLM(folder, threads=1).generate([5], max_tokens=3)
            except ModelError:
                pass
            saver.join()
        print("alive")
    """
    assert output_of(code, shutil.copytree(EXPORT, tmp_path / "model")) == ["alive"]


def test_a_bus_error_elsewhere_is_not_hidden(llama, tmp_path):
    code = f"""
        import faulthandler, mmap
        llm = LLM(folder)
        faulthandler.enable()
        again = LLM(folder)
        with open({str(tmp_path / "other")!r}, "w+b") as file:
            file.truncate(1 << 16)
            view = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            print(view[-1])
    """
    done = subprocess.run(command(code, llama[0]), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("Bus error")) == (-signal.SIGBUS, 1)


FORK = """
import signal, threading, time, warnings
from kvdecode import RequestError
warnings.simplefilter("ignore", DeprecationWarning)
llm = LLM(folder, threads=2)
context = llm.context()
def answer(llm):
    return llm.generate([5, 6, 7], max_tokens=5, ignore_eos=True).token_ids
right = answer(llm)
def in_child(*calls):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        for call in calls:
            try:
                print(call(), flush=True)
            except RequestError as error:
                print("forked" if "was forked" in str(error) else repr(error), flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_of_an_idle_model_uses_it_and_closes_it(llama):
    code = "in_child(lambda: answer(llm) == right, lambda: context.append([5]), llm.close)"
    assert output_of(FORK + code, llama[0]) == ["True", "None", "None"]


def test_a_child_forked_inside_another_threads_step_fails_at_once(llama):
    code = """
inside, done = threading.Event(), threading.Event()
def pause(*_):
    inside.set()
    done.wait()
busy = threading.Thread(target=lambda: llm.generate([5], max_tokens=1, logits_processor=pause))
busy.start()
inside.wait()
in_child(
    lambda: answer(llm),
    lambda: llm.engine.submit([5]),
    lambda: context.token_ids,
    context.close,
    llm.close,
    lambda: answer(LLM(folder)) == right,
)
done.set()
busy.join()
print(answer(llm) == right)
"""
    assert output_of(FORK + code, llama[0]) == ["forked"] * 3 + ["None"] * 2 + ["True"] * 2


def test_children_forked_at_any_moment_answer_rightly_or_fail(llama):
    code = """
def work():
    while True:
        context.rewind(0)
        context.append([5] * 40)
        context.generate(max_tokens=3)
threading.Thread(target=work, daemon=True).start()
for _ in range(20):
    time.sleep(0.003)
    in_child(lambda: answer(llm) == right, lambda: context.token_ids is not None)
"""
    assert set(output_of(FORK + code, llama[0])) <= {"True", "forked"}


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("jinja2", "llm.tokenize([{'role': 'user', 'content': 'a'}])"),
        ("llguidance", "llm.generate([5], regex='a')"),
    ],
)
def test_a_fork_during_the_first_request_of_a_kind(llama, tmp_path, module, call):
    add_tokenizer(folder := shutil.copytree(llama[0], tmp_path / "model"))
    code = f"""
importing = threading.Event()
class Slow:
    def find_spec(name, *_):
        if name.startswith("{module}.") and not importing.is_set():
            importing.set()
            time.sleep(0.2)
sys.meta_path.insert(0, Slow)
threading.Thread(target=lambda llm=LLM(folder, threads=1): {call}).start()
importing.wait()
in_child(lambda: bool({call}))
"""
    assert output_of(FORK + code, folder) == ["True"]


def hollow(llama, folder, **sizes):
    """A bf16 checkpoint of any size, which takes no disk."""
    config = json.loads((llama / "config.json").read_text()) | sizes
    header, end = {}, 0
    for at in describe(config, "").locations.values():
        span = [end, end := end + 2 * math.prod(at.shape)]
        header[at.names[0]] = {"dtype": "BF16", "shape": at.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return end


@pytest.mark.parametrize(
    ("share", "precision", "cure"),
    [
        (1.5, "fp32", "Use precision bf16"),
        (0.8, "auto", "Use precision int8"),
        (0.5, "int8", "Use precision int4"),
        (0.2, "int4", "Even int4"),
    ],
)
def test_too_big_a_model_is_refused_unread(llama, tmp_path, monkeypatch, share, precision, cure):
    size = hollow(llama[0], tmp_path, intermediate_size=1 << 24)
    monkeypatch.setattr("kvdecode.runtime.device.usable_memory", lambda: int(share * size))
    monkeypatch.setattr("kvdecode.files.folder.digest", pytest.fail)
    with pytest.raises(ModelError, match=f"too big.*{cure}"):
        LLM(tmp_path, precision=precision, device="cpu")


def test_the_precision_that_is_advised_loads_and_takes_what_was_said(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    size = hollow(llama[0], tmp_path, intermediate_size=1 << 14, hidden_size=96)
    monkeypatch.setattr("kvdecode.runtime.device.usable_memory", lambda: size)
    with pytest.raises(ModelError) as refusal:
        LLM(tmp_path, device="cpu")
    precision, said = re.search(
        r"Use precision (\w+), which takes (\S+) MiB", str(refusal.value)
    ).groups()
    LLM(tmp_path, device="cpu", precision=precision).close()
    (packed,) = tmp_path.glob(f"cache/*/{WEIGHTS_FILE}")
    assert packed.stat().st_size / 2**20 == pytest.approx(float(said), rel=0.05)


def test_too_big_an_export_is_refused(monkeypatch):
    monkeypatch.setattr("kvdecode.runtime.usable_memory", lambda: 300_000)
    with pytest.raises(ModelError, match=r"too big.*checkpoint at precision int"):
        LLM(EXPORT)
