"""Finding a GGUF file, on disk and on a hub, and refusing one that cannot run."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFEndian, GGUFReader, dequantize
from gguf_writing import write_gguf
from mock_hub import FIRST, REPO
from typer.testing import CliRunner

from kvdecode import LLM, SamplingParams
from kvdecode.cli import _app
from kvdecode.errors import ModelError, RequestError
from kvdecode.files.cache import entries
from kvdecode.gguf_files import GgufSource, find_model
from kvdecode.gguf_files.header import Header

MODEL = Path(__file__).parents[1] / "weights/converted/llama.gguf"
TENSORS = {name: np.full((2, 32), i, np.float32) for i, name in enumerate("abc")}
NAMES = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m-IQ4_XS.GGUF"),
    *("m.f16.gguf", "m-BF16.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "old/m-Q4_0.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "m-mmproj-Q8_0.gguf", "imatrix_m.gguf", "config.json"),
]


def tokens(model, **options):
    with LLM(model, device="cpu", max_length=32, speculate="none", **options) as llm:
        return llm.generate([1, 2, 3], SamplingParams(max_tokens=4, ignore_eos=True)).token_ids


def rewritten(path, more=None, **options):
    """The small model in F32, with more metadata."""
    header = Header.read([MODEL])
    skipped = ("GGUF.", "general.architecture")
    metadata = {k: v for k, v in header.metadata.items() if not k.startswith(skipped)}
    tensors = {t.name: dequantize(t.data, t.tensor_type) for t in GGUFReader(MODEL).tensors}
    return write_gguf(path, metadata | (more or {}), tensors, **options)


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("Q4_K", "m-Q4_K.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("iq4_xs", "m-IQ4_XS.GGUF"),
        ("F16", "m.f16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-Q4_0.gguf", "m-Q4_0.gguf"),
        ("old", "old/m-Q4_0.gguf"),
    ],
)
def test_a_variant_chooses_one_file(folder, variant, name):
    source, unused = find_model(folder, variant=variant)
    assert (source.local_files()[0], unused) == (folder / name, None)
    assert find_model(f"{folder}:{variant}")[0].local_files() == source.local_files()


def test_no_clear_choice_lists_the_choices(folder):
    with pytest.raises(ModelError, match=r"several GGUF files\. .*BF16, IQ4_XS, Q4_0_4_4") as error:
        find_model(folder)
    assert not any(word in str(error.value) for word in ("mmproj", "imatrix", "00002"))
    with pytest.raises(ModelError, match=r"one of these: m-Q4_0\.gguf, old/m-Q4_0\.gguf\.$"):
        find_model(folder, variant="Q4_0")
    with pytest.raises(ModelError, match="no GGUF file of the variant 'K_M'"):
        find_model(folder, variant="K_M")
    with pytest.raises(RequestError, match="one file"):
        find_model(folder / NAMES[0], variant="Q4_K")
    (folder / "model.safetensors").touch()
    assert not isinstance(find_model(folder)[0], GgufSource)


def test_any_part_names_a_split_model_and_all_are_needed(tmp_path):
    rewritten(tmp_path / "m.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) > 1
    assert tokens(parts[-1]) == tokens(tmp_path) == tokens(MODEL, precision="fp32")
    parts[1].write_bytes(parts[0].read_bytes())
    with pytest.raises(ModelError, match="named as part 2"):
        tokens(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=f"{parts[1].name} is missing"):
        tokens(parts[0])


def test_a_hub_variant_is_downloaded_alone_and_parsed_once(server, disconnect, monkeypatch):
    server.commits[FIRST] = dict.fromkeys(NAMES, b"other") | {NAMES[1]: MODEL.read_bytes()}
    expected = tokens(MODEL)
    assert tokens(REPO, variant="Q4_K_M") == expected
    cache = Path(os.environ["HF_HUB_CACHE"])
    assert [path.name for path in cache.glob("*/snapshots/*/*")] == [NAMES[1]]
    assert {entry.kind for entry in entries() if entry.model == REPO} == {"GGUF text", "auto"}
    words = disconnect()
    with pytest.raises(ModelError, match=words):
        tokens(REPO, variant="Q4_K")
    monkeypatch.delattr(Header, "read")
    assert tokens(f"{REPO}:q4_k_m") == expected


def test_a_file_that_changes_is_read_again_whatever_its_name(tmp_path):
    for stop in (5, 6):
        words = {"tokenizer.ggml.tokens": [*"abcdefg"], "tokenizer.ggml.eos_token_id": stop}
        text = find_model(rewritten(tmp_path / "sha256-0f", words))[0].text_folder()
        assert json.loads((text / "generation_config.json").read_text())["eos_token_id"] == [stop]


def test_another_tokenizer_is_the_cure_for_an_unknown_one(tmp_path):
    words = {"model": "gpt2", "tokens": ["a", "b", "ab"], "merges": ["a b"], "pre": "novel"}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    model = rewritten(tmp_path / "m.gguf", metadata)
    other = write_gguf(tmp_path / "words.gguf", metadata | {"tokenizer.ggml.pre": "gpt-2"})
    with LLM(model, device="cpu", max_length=32, tokenizer=other) as llm:
        assert llm.tokenize("abb") == [2, 1]
    with pytest.raises(ModelError, match="'novel'"):
        tokens(model)


def test_a_variant_is_calibrated_as_its_file_is(tmp_path):
    path = rewritten(tmp_path / "m-F32.gguf")
    (tmp_path / "m-Q4_0.gguf").touch()
    settings = {"precision": "int4", "calibration": "self"}
    assert tokens(tmp_path, variant="F32", **settings) == tokens(path, **settings)


def test_build_takes_a_variant(tmp_path):
    for name in ("m-F32.gguf", "m-Q8_0.gguf"):
        (tmp_path / name).write_bytes(MODEL.read_bytes() if "F32" in name else b"")
    command = ["build", str(tmp_path), "-o", str(tmp_path / "built"), "--variant", "f32"]
    assert CliRunner().invoke(_app, command, catch_exceptions=False).exit_code == 0
    assert tokens(tmp_path / "built") == tokens(MODEL)


def patched(after, layout, value):
    def damage(data):
        at = data.index(after) + len(after)
        return data[:at] + struct.pack(layout, *value) + data[at + struct.calcsize(layout) :]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: data[:60], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"<!DOCTYPE html>" * 9, "not a GGUF file"),
        (lambda data: b"tjgg" + data, "before GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (patched(b"GGUF", "<I", [1]), "version 1"),
        (patched(b"GGUF", "<IQ", [3, 2**60]), f"claims {2**60} tensors"),
        (patched(b"list", "<IIQ", [9, 5, 2**60]), f"array of {2**60}"),
        (patched(b"list", "<IIQQ", [9, 8, 1, 2**63]), "truncated or damaged"),
        (patched(b"list", "<I", [77]), "damaged header"),
        (patched(b"\1\0\0\0\0\0\0\0c", "<IQQI", [2, 32, 2, 200]), "type number 200"),
        (patched(b"\1\0\0\0\0\0\0\0c", "<IQQ", [2, 2**40, 2**40]), "damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_its_cause(tmp_path, damage, message):
    path = write_gguf(tmp_path / "a.gguf", {"list": ["x", "y"]}, TENSORS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"a.gguf .*{message}"):
        LLM(path, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endianess": GGUFEndian.BIG}, "big-endian"),
        ({"architecture": "clip"}, "projector"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"general.type": "imatrix"}}, "importance matrix"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(tmp_path / "a.gguf", tensors=TENSORS, **options), device="cpu")
