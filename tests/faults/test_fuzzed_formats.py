"""Whatever our own files hold, using them works or raises a KVDecodeError."""

import json
import shutil
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from damage import damaged
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode import LLM, KVDecodeError, ModelError
from kvdecode.context.saved import _checksum
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.runtime import Options, Row, open_built
from kvdecode.weights import build
from kvdecode.weights.built_record import BuiltRecord

HELLO = [{"role": "user", "content": "Hi"}]
DEEP = "[" * 100_000


@pytest.fixture(scope="module")
def llm(chatter):
    with LLM(chatter, device="cpu", threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def entry(chatter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("entry") / "entry"
    shutil.copytree(prepare(locate(chatter), "fp32"), folder)
    step(folder)
    return folder, json.loads((folder / "manifest.json").read_text())


def step(folder):
    runner = open_built(folder, Options(max_batch=1, kv_memory=1 << 20, threads=1))
    runner.native.step([Row([5, 6, 7], 0, [0], 1)])


@settings(max_examples=400)
@given(st.data())
def test_a_manifest(entry, data):
    folder, fields = entry
    (folder / "manifest.json").write_text(json.dumps(data.draw(damaged(fields))))
    with suppress(KVDecodeError):
        step(folder)


@pytest.fixture(scope="module")
def built(chatter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    build(locate(chatter), folder, "fp32")
    return folder, json.loads((folder / "kvdecode.json").read_text())


@settings(max_examples=150)
@given(st.data())
def test_a_built_folders_record(built, llm, data):
    folder, fields = built
    (folder / "kvdecode.json").write_text(json.dumps(data.draw(damaged(fields))))
    try:
        with LLM(folder, device="cpu", threads=1) as copy:
            assert (copy.logits("Hi") == llm.logits("Hi")).all()
    except ModelError as error:
        assert "kvdecode.json" in str(error)


@pytest.mark.parametrize(
    "change",
    [{"version": True}, {"fingerprint": "0" * 64 + "\n"}, {"files": [1]}, {"precision": "int7"}],
    ids=str,
)
def test_a_record_that_is_nearly_right(built, tmp_path, change):
    (tmp_path / "kvdecode.json").write_text(json.dumps(built[1] | change))
    with pytest.raises(ModelError, match=r"kvdecode\.json.*Build a new folder") as caught:
        BuiltRecord.read(tmp_path)
    assert next(iter(change)) in str(caught.value).replace(str(tmp_path), "")


@pytest.fixture(scope="module")
def saved(llm, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "chat"
    with llm.context() as context:
        context.append(HELLO, tools=[{"name": "f"}], template_args={"title": "T"})
        context.generate(max_tokens=3)
        context.append(HELLO)
        context.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    del metadata["sha256"]
    return path, metadata, safetensors.numpy.load(path.read_bytes())


def write(path, metadata, tensors):
    """The checksum is made to fit, as by another program that writes the format."""
    signed = metadata | {"sha256": _checksum(metadata, tensors)}
    safetensors.numpy.save_file(tensors, path, signed)


def use(llm, path, metadata, tensors):
    write(path, metadata, tensors)
    with suppress(KVDecodeError), llm.restore(path) as context:
        with suppress(KVDecodeError), context.fork() as fork:
            fork.rewind(len(fork.token_ids) * 2 // 3)
            fork.append(HELLO)
        context.generate(max_tokens=2)
        context.append(HELLO)
        context.save(path)
    assert llm.stats().pages_used == 0


@settings(max_examples=400)
@given(st.data())
def test_a_saved_conversation(llm, saved, data):
    path, metadata, tensors = saved
    conversation = data.draw(damaged(json.loads(metadata["conversation"])))
    use(llm, path, metadata | {"conversation": json.dumps(conversation)}, tensors)


@pytest.mark.parametrize("marks", [[[float("inf"), 1]], [[1, -9]], [[1, 9]]], ids=str)
def test_marks_that_fit_no_conversation(llm, saved, marks):
    path, metadata, tensors = saved
    conversation = json.loads(metadata["conversation"]) | {"marks": marks}
    write(path, metadata | {"conversation": json.dumps(conversation)}, tensors)
    with pytest.raises(ModelError, match="is damaged"):
        llm.restore(path)


@settings(max_examples=60)
@given(st.data())
def test_saved_metadata(llm, saved, data):
    path, metadata, tensors = saved
    key = data.draw(st.sampled_from(sorted(metadata)))
    value = data.draw(st.sampled_from([None, "", "0", "-1", "1.5", "9" * 5000, "null", DEEP]))
    use(llm, path, {k: v for k, v in (metadata | {key: value}).items() if v is not None}, tensors)


CHANGES = [
    lambda array: array[:0],
    lambda array: array[:-1],
    lambda array: array[None],
    lambda array: np.array(array.flat[0]),
    lambda array: -array,
    lambda array: array * 1000,
    lambda array: np.full(array.shape, np.nan, np.float32),
    *(
        lambda array, dtype=dtype: array.astype(dtype)
        for dtype in (bool, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    ),
]


@settings(max_examples=150)
@given(st.data())
def test_saved_tensors(llm, saved, data):
    path, metadata, tensors = saved
    name = data.draw(st.sampled_from(["token_ids", "kv.key.0", "kv.value.1", "embeddings", "x"]))
    changed = {key: array for key, array in tensors.items() if key != name}
    if change := data.draw(st.sampled_from([None, *CHANGES])):
        changed[name] = change(tensors.get(name, tensors["token_ids"]))
    use(llm, path, metadata, changed)


PIECES = st.sampled_from(["a", "b", "é", "😀", "\n", "\0", "\ufffd"])
STOPS = st.lists(PIECES, min_size=1, max_size=4).map("".join)


@settings(max_examples=200)
@given(st.lists(PIECES, max_size=20).map("".join), st.lists(STOPS, max_size=4))
def test_a_request_ends_where_its_first_stop_does(llm, text, stops):
    script = iter([*llm.tokenize(text), 2])
    done = llm.generate("a", stop=stops, logits_processor=lambda _, row: row.put(next(script), 1e4))
    ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
    seen = text[: min(ends, default=None)]
    assert done.text == seen[: min((seen.index(s) for s in stops if s in seen), default=None)]


@given(damaged(["a", "bc"]))
def test_any_stop_strings(llm, stop):
    with suppress(KVDecodeError):
        assert llm.generate("a", max_tokens=2, stop=stop).finish_reason in ("stop", "length")
