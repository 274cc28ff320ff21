"""A context's conversation, its streams and its files."""

import errno
import json
import shutil
import threading
from types import MappingProxyType

import pytest
import safetensors.numpy
from small_engines import SAMPLED, assert_idle, cold, ids, small
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvdecode import LLM, ContextOverflowError, ModelError, RequestError


def user(text):
    return {"role": "user", "content": text}


def answer(llm, context, text):
    """Make the model reply with this text and EOS."""
    script = iter([*llm.tokenize(text), 2])
    context.generate(logits_processor=lambda _, row: row.put(next(script), 1e4))
    return {"role": "assistant", "content": text}


def test_a_conversation_is_what_the_template_renders(talker, tmp_path):
    llm, reference = small(talker, 16), AutoTokenizer.from_pretrained(talker)

    def rendered(*messages):
        return reference.apply_chat_template(
            list(messages), add_generation_prompt=True, return_dict=False, title="T"
        )

    context = llm.context()
    context.append([MappingProxyType(user("the cat"))], template_args={"title": "T"})
    assert context.token_ids == rendered(user("the cat"))
    first = [user("the cat"), answer(llm, context, "sat on the mat ")]  # the template trims it
    length = len(context.token_ids)
    context.save(tmp_path / "chat")
    for each in (context.fork(), llm.restore(tmp_path / "chat"), context):
        each.append([user("and the dog?")])
        assert each.token_ids == rendered(*first, user("and the dog?"))
    answer(llm, context, "ate a banana")
    context.rewind(length)
    context.append([user("why?")])
    assert context.token_ids == rendered(*first, user("why?"))
    assert (context.logits() == cold(talker).logits(context.token_ids)[-1]).all()


HARMONY = "<|channel|>analysis<|message|>a dog<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        (HARMONY + "the mat", "the mat"),
        ("<|channel|>analysis<|message|>a dog", ""),
        ("<|channel>thought\na dog<channel|>the mat", "the mat"),
        ("<|channel>thought\na dog", ""),
        ("the mat", "the mat"),
    ],
)
def test_a_reasoning_channel_stays_out_of_the_history(talker, tmp_path, reply, kept):
    path = shutil.copytree(talker, tmp_path / "model") / "tokenizer.json"
    marks = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|channel>", "<channel|>"]
    marks = marks[4:] if "thought" in reply else marks[:4]
    fields = json.loads(path.read_text("utf-8"))
    vocab, merges = fields["model"]["vocab"], fields["model"]["merges"]
    for _ in marks:  # They take the places of the last words.
        del vocab["".join(merges.pop())]
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.add_special_tokens(marks)
    tokenizer.save(str(path))
    with LLM(path.parent, threads=1) as llm, llm.context() as context:
        context.append([user("the cat")])
        answer(llm, context, reply)
        context.append([user("why?")])
        expected = [user("the cat"), {"role": "assistant", "content": kept}, user("why?")]
        assert context.token_ids == llm.tokenize(expected)


def test_a_fork_shares_pages_until_one_is_written(folder):
    llm = small(folder, 8, prefix_cache=False)
    context = llm.context()
    context.append(ids(80))
    fork = context.fork()
    assert llm.stats().pages_used == 3
    fork.append(ids(5))
    assert llm.stats().pages_used == 4
    del context, fork
    assert_idle(llm)


def test_a_failed_call_changes_nothing(folder):
    context = small(folder, 2).context()
    context.append(ids(60))

    def fail_later(known, _logits):
        assert len(known) < 70

    with pytest.raises(AssertionError):
        context.generate(logits_processor=fail_later, overflow="shift", **SAMPLED)
    with pytest.raises(ContextOverflowError):
        context.append(ids(5))
    with pytest.raises(RequestError, match="0 to 60"):
        context.rewind(61)
    assert context.token_ids == ids(60)
    assert (context.logits() == cold(folder).logits(ids(60))[-1]).all()
    context.close()
    with pytest.raises(RequestError, match="closed"):
        context.logits()


@pytest.mark.parametrize("read", [2, 4, 10])
def test_a_closed_stream_leaves_what_it_gave_even_across_shifts(folder, read):
    llm, params = small(folder, 8, max_length=64), SAMPLED | {"overflow": "shift"}
    context = llm.context()
    context.append(ids(60))
    twin = context.fork()
    twin.generate(max_tokens=read, **params)
    stream = context.stream(**params)
    for _ in range(read):
        next(stream)
    with pytest.raises(RequestError, match="streaming"):
        context.rewind(0)
    llm.generate([3], max_tokens=50, **SAMPLED)  # the stream runs ahead of its reader
    stream.close()
    assert context.token_ids == twin.token_ids


def test_a_processor_that_calls_a_busy_context_fails_instead_of_waiting(folder):
    llm = small(folder, 8)
    context = llm.context()
    thread = threading.Thread(target=context.generate, kwargs={"max_tokens": 3}, daemon=True)

    def peek(_ids, _logits):
        thread.start()
        while context._lock.acquire(blocking=False):
            context._lock.release()
            thread.join(0.001)
        return context.token_ids

    with pytest.raises(RequestError, match="logits processor"):
        llm.generate([3], logits_processor=peek)
    thread.join()


@pytest.fixture
def saved(folder, tmp_path):
    with cold(folder).context() as context:
        context.append(ids(70))
        context.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_a_damaged_file_is_refused(folder, saved):
    whole = saved.read_bytes()
    flips = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for at in (*range(0, 900, 7), len(whole) - 1)
    ]
    for damaged in (b"", whole[:100], whole[:-1], *flips):
        saved.write_bytes(damaged)
        with pytest.raises(ModelError, match=saved.name):
            cold(folder).restore(saved)
    assert_idle(cold(folder))


def test_other_files_are_refused_with_the_reason(folder, talker, saved):
    with pytest.raises(ModelError, match="another model"):
        cold(talker).restore(saved)
    with pytest.raises(ModelError, match="precision"):
        LLM(folder, precision="int8").restore(saved)
    with pytest.raises(ContextOverflowError):
        small(folder, 2).restore(saved)
    with pytest.raises(ModelError, match="not a context"):
        cold(folder).restore(folder / "model.safetensors")
    with pytest.raises(ModelError, match="no saved context"):
        cold(folder).restore(saved.with_name("missing"))
    saved.write_bytes(saved.read_bytes().replace(b'"version":"2"', b'"version":"4"'))
    with pytest.raises(ModelError, match="Upgrade"):
        cold(folder).restore(saved)


def test_kv_of_another_type_is_recomputed(folder, saved):
    llm = LLM(folder, kv_dtype="fp16", prefix_cache=False)
    assert (llm.restore(saved).logits() == llm.logits(ids(70))[-1]).all()


def test_a_failed_save_keeps_the_old_file(folder, saved, monkeypatch):
    before, context = saved.read_bytes(), cold(folder).context()

    def fill_the_disk(_tensors, path, _metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(RequestError, match="No space"):
        context.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])
