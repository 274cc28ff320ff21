"""The harness's model type, against the harness's own transformers backend."""

import json
import os
import random
import socket
import subprocess
import sys
from functools import partial

import datasets
import lm_eval
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kvdecode import LLM, ContextOverflowError, RequestError
from kvdecode.integrations.lm_eval import KVDecodeLM

LENGTH = 160
WITHOUT_TORCH_OR_NETWORK = """
import os, sys
from importlib.machinery import PathFinder
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
find, hidden = PathFinder.find_spec, ("torch", "transformers")
PathFinder.find_spec = lambda name, *rest: None if name in hidden else find(name, *rest)
from kvdecode.cli import main
main()
"""
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "num_fewshot": 1,
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "{{ choices[0] }}",
        "gen_prefix": "It is",
        "generation_kwargs": {"until": ["ou", "\n", "<|turn|>"], "max_gen_toks": 24},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "passage"},
}


@pytest.fixture(scope="module", autouse=True)
def no_network():
    """Attempts are counted, because the harness and its libraries would swallow their errors."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("These tests use no network.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(socket.socket, "connect", refuse)
        yield
    assert not attempts


@pytest.fixture(scope="module")
def documents(prose):
    """The last one's question, and several passages, are longer than the model can hold."""
    words = prose.split()
    return [
        {
            "question": " ".join(words[7 * i : 7 * i + size]),
            "choices": ["a", " ".join(words[i : i + 2]), " ".join(words[50 + i : 56 + i])],
            "answer": i % 3,
            "passage": " ".join(words[i : i + 3 * size]),
        }
        for i, size in enumerate([1, 4, 9, 14, 20, 90])
    ]


@pytest.fixture(scope="module")
def reference(writer):
    return HFLM(str(writer), device="cpu", dtype="float32", max_length=LENGTH)


@pytest.fixture(scope="module")
def ours(writer):
    return KVDecodeLM(writer, device="cpu", threads=1, max_length=LENGTH)


def requests(*arguments):
    return [Instance("loglikelihood", {}, args, i) for i, args in enumerate(arguments)]


def evaluate(documents, model, names=TASKS, **arguments):
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    shared = {"custom_dataset": lambda **_: data, "test_split": "test"}
    return lm_eval.simple_evaluate(
        model,
        tasks=[{"task": name, **shared, **TASKS[name]} for name in names],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **arguments,
    )


@pytest.fixture(autouse=True)
def no_survey_of_the_machine(monkeypatch):
    """It takes seconds, and only fills a field of the report."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


@pytest.mark.parametrize("chat", [False, True])
def test_tasks_match_the_transformers_backend(writer, documents, reference, chat):
    arguments = {"apply_chat_template": chat, "system_instruction": "Be brief."}
    expected = evaluate(documents, reference, **arguments)
    loading = f"pretrained={writer},threads=1,max_length={LENGTH}"
    found = evaluate(documents, "kvdecode", model_args=loading, device="cpu", **arguments)

    for name in TASKS:
        metrics = {k: v for k, v in expected["results"][name].items() if not isinstance(v, str)}
        assert {k: found["results"][name][k] for k in metrics} == pytest.approx(metrics, rel=1e-3)
        for mine, theirs in zip(found["samples"][name], expected["samples"][name], strict=True):
            assert mine["arguments"] == theirs["arguments"]
            for [answer], [wanted] in zip(mine["resps"], theirs["resps"], strict=True):
                if name == "write":
                    assert answer == wanted
                else:
                    assert answer == pytest.approx(wanted, rel=1e-5, abs=1e-4)
    assert len({sample["resps"][0][0] for sample in found["samples"]["write"]}) > 3


def test_edge_cases_match_too(ours, reference):
    greedy = ours.llm.generate("The old", max_tokens=2).text
    pairs = requests(
        ("", "No context"), ("", "<s>BOS"), ("<s>Own BOS", " x"), ("End ", "y"), ("The old", greedy)
    )
    found = ours.loglikelihood(pairs)
    for mine, theirs in zip(found, reference.loglikelihood(pairs), strict=True):
        assert mine == pytest.approx(theirs, abs=1e-4)
    assert {is_greedy for _, is_greedy in found} == {False, True}
    assert ours.loglikelihood(requests(("Nothing follows", ""))) == [(0, True)]
    assert ours.loglikelihood([]) == ours.generate_until([]) == []


def test_options_for_text_match(writer, llm):
    mine = KVDecodeLM(llm, add_bos_token=False, template_args={"title": "Notes"})
    theirs = HFLM(
        str(writer), device="cpu", add_bos_token=False, chat_template_args={"title": "Notes"}
    )
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    for new_turn in (True, False):
        text = mine.apply_chat_template(messages, new_turn)
        assert text == theirs.apply_chat_template(messages, new_turn)
    assert mine.tok_encode("Hi") == theirs.tok_encode("Hi")
    assert mine.loglikelihood_rolling(requests(("",))) == [0]
    assert mine.tokenizer_name != KVDecodeLM(llm).tokenizer_name


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_compute_their_context_once(writer, prose, prefix_cache):
    """Contexts of every length within a page, in a cache too small for all of them."""
    with LLM(writer, threads=1, max_length=64, kv_memory="200KB", prefix_cache=prefix_cache) as llm:
        lm = KVDecodeLM(llm)
        contexts = [f"{i} {prose[i : 2 * i + 40]}".strip() for i in range(40)]
        choices = [" a", " zebra", " quite another"]
        lm.loglikelihood(requests(*((c, choice) for choice in choices for c in contexts)))

        once = sum(len(lm.tok_encode(context)) for context in contexts)
        fed = sum(len(lm.tok_encode(choice, False)) - 1 for choice in choices)
        stats = llm.stats()
        assert stats.pages < len(contexts)
        assert stats.computed_tokens == once + fed * len(contexts)
        assert stats.pages_used == 0


def test_questions_share_steps_and_their_examples(writer, prose):
    with LLM(writer, threads=1) as llm:
        lm = KVDecodeLM(llm)
        questions = [f"{prose[:400]} {i}?" for i in range(30)]
        lm.loglikelihood(requests(*((q, choice) for q in questions for choice in (" zebra", " a"))))
        stats, shared = llm.stats(), len(lm.tok_encode(prose[:400])) // 32 * 32
        assert stats.cached_tokens >= 29 * shared > 0
        assert stats.computed_tokens < shared + 30 * 45
        assert stats.steps < 15


@pytest.fixture(scope="module")
def cramped(writer):
    with LLM(writer, threads=1, max_length=96, max_batch=3, kv_memory="50KB") as llm:
        assert llm.stats().pages == 3
        yield llm


_IDS = st.integers(1, 47).flatmap(lambda n: st.lists(st.integers(3, 4), min_size=n, max_size=n))


@settings(max_examples=25)
@given(st.lists(_IDS, min_size=1, max_size=4), st.lists(_IDS, min_size=1, max_size=5))
def test_scores_equal_those_alone_however_little_fits(llm, cramped, contexts, continuations):
    pairs = [(context, tokens) for tokens in continuations for context in contexts]
    found = sorted(cramped.engine.score(pairs))
    for (_, logprob, _), (context, tokens) in zip(found, pairs, strict=True):
        alone = llm.score(context + tokens)[-len(tokens) :]
        assert logprob == pytest.approx(alone.sum(dtype=float), rel=1e-6)
    assert cramped.stats().pages_used == 0


def test_samples_differ_within_a_run_and_repeat_with_its_seed(ours):
    sampled = requests(*[("Once", {"do_sample": True, "temperature": 1, "max_gen_toks": 8})] * 4)
    random.seed(1)
    first = ours.generate_until(sampled)
    random.seed(1)
    assert ours.generate_until(sampled) == first
    assert len(set(first)) == 4


def test_thinking_is_dropped_and_stops_nothing(llm):
    [whole] = KVDecodeLM(llm).generate_until(requests(("Once", {"max_gen_toks": 30})))
    thought, end = whole[:4], whole[8:14]
    asked = requests(("Once", {"max_gen_toks": 30, "until": [thought]}))
    assert KVDecodeLM(llm, think_end_token=end).generate_until(asked) == [whole[14:].lstrip()]


@pytest.mark.parametrize("end", ["<|turn|>", "b<|turn|>", 3, "3"])
def test_a_special_token_can_end_the_thinking(llm, end):
    encode = partial(llm.engine.prompts.tokenizer.encode, add_special_tokens=False)
    script = iter([*encode("a.b"), 3, *encode("c.b"), 3, *encode(" yes.no"), 2])
    asked = {"until": ["."], "logits_processor": lambda _, row: row.put(next(script), 1e4)}
    lm = KVDecodeLM(llm, think_end_token=end, enable_thinking=True)
    assert lm.generate_until(requests(("Once", asked))) == ["yes"]


def test_thinking_needs_its_end(llm):
    for bad in ({"enable_thinking": True}, {"think_end_token": 10**6}, {"think_end_token": 1.5}):
        with pytest.raises(RequestError, match="think_end_token"):
            KVDecodeLM(llm, **bad)


def test_a_special_token_can_be_a_stop(llm):
    before = llm.stats().generated_tokens
    asked = {"until": "<|turn|>", "logit_bias": {3: 100}}
    assert KVDecodeLM(llm).generate_until(requests(("Once", asked))) == [""]
    assert llm.stats().generated_tokens == before + 1


def test_results_reach_the_harness_cache_as_they_come(llm, tmp_path):
    """So a run that is interrupted need not repeat them."""
    lm = KVDecodeLM(llm)
    cached = CachingLM(lm, str(tmp_path / "cache.db"))
    for kind, args in [
        ("loglikelihood", ("Once", " upon")),
        ("loglikelihood_rolling", ("Once upon",)),
        ("generate_until", ("Once", {"max_gen_toks": 4})),
    ]:
        results = getattr(lm, kind)(requests(args))
        steps = llm.stats().steps
        assert getattr(cached, kind)(requests(args)) == results
        assert llm.stats().steps == steps
    cached.dbdict.close()


def test_what_cannot_be_done_is_refused(writer, llama, ours):
    for asked, message in [
        ({"num_beams": 4}, "no beam search"),
        ({"typical_p": 0.5}, "no parameter 'typical_p'"),
        ({"max_gen_toks": LENGTH}, "no room for a prompt"),
    ]:
        with pytest.raises(RequestError, match=message):
            ours.generate_until(requests(("Once", {"max_gen_toks": 4} | asked)))
    with pytest.raises(ContextOverflowError, match="The continuation"):
        ours.loglikelihood(requests(("Once", "~" * (LENGTH + 1))))
    with pytest.raises(RequestError, match="Only the default"):
        ours.chat_template("rag")
    with pytest.raises(RequestError, match=r"no option 'dtype'.*precision"):
        KVDecodeLM(writer, dtype="float16")
    with pytest.raises(RequestError, match="already loaded"):
        KVDecodeLM(ours.llm, precision="int8")
    with pytest.raises(RequestError, match="pretrained=MODEL"):
        KVDecodeLM.create_from_arg_string("precision=int8")
    with pytest.raises(RequestError, match="no tokenizer"):
        KVDecodeLM(llama[0])


def test_the_command_line(writer, documents, tmp_path):
    """Without --device, so that the harness asks for a GPU, and without torch."""
    (tmp_path / "data.json").write_text(json.dumps(documents))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}}}
    task = {"task": "choose", "test_split": "test", **source, **TASKS["choose"]}
    (tmp_path / "choose.yaml").write_text(json.dumps(task))
    arguments = [writer, "--tasks", "choose.yaml", "--threads", "1", "--max-length", str(LENGTH)]
    arguments += ["--model_args", "add_bos_token=False", "--output_path", "out", "--log_samples"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_TORCH_OR_NETWORK, "eval", *arguments]
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True, timeout=300)

    [report] = (tmp_path / "out").rglob("results*.json")
    assert json.loads(report.read_text())["config"]["model_max_length"] == LENGTH
    [samples] = (tmp_path / "out").rglob("samples*.jsonl")
    theirs = HFLM(str(writer), device="cpu", max_length=LENGTH, add_bos_token=False)
    expected = evaluate(documents, theirs, ["choose"])["samples"]["choose"]
    for line, sample in zip(samples.read_text().splitlines(), expected, strict=True):
        found = [float(logprob) for logprob, _ in json.loads(line)["filtered_resps"]]
        wanted = [logprob for logprob, _ in sample["filtered_resps"]]
        assert found == pytest.approx(wanted, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "--tasks", "piqa"], 'Run: pip install "kvdecode[eval]"'),
        (["--tasks", "piqa", "model"], "kvdecode eval MODEL --tasks piqa"),
        (["model"], "kvdecode eval MODEL --tasks piqa"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_message(arguments, message):
    program = "import sys; sys.modules['lm_eval'] = None; from kvdecode.cli import main; main()"
    command = [sys.executable, "-c", program, "eval", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("Error: ") and line.endswith(message)
