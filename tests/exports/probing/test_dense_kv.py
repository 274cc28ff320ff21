"""Any order of calls on too little KV memory gives what each would give cold and alone."""

import random
from pathlib import Path

import numpy as np
import pytest
from made_exports import HIDDEN, POSITIONS, VOCAB, Interface, export

from kvdecode import LLM, ContextOverflowError, RequestError, runtime
from kvdecode.loading import load

DATA = Path(__file__).parents[1] / "data"
SAMPLED = {"ignore_eos": True, "temperature": 2.0, "logprobs": 0}


def cramped(path, length, sequences):
    """A model with KV memory for so many sequences of this length, their banks included."""
    runner = load(path, runtime.Options(max_length=length, threads=1), rewrite=False).runner
    copies = 2 if runner.name == "shared" else 3
    memory = int(sequences * copies * (length + 16) * runner.token_bytes)
    return LLM(path, rewrite=False, max_length=length, kv_memory=memory, max_batch=3, threads=1)


class Use:
    """Each public method is a move. Results are judged by their logits, since rounding differs."""

    def __init__(self, llm, cold, length, tolerance, file, seed):
        self.llm, self.cold, self.length, self.tolerance = llm, cold, length, tolerance
        self.file, self.random = file, random.Random(seed)
        self.requests, self.contexts = {}, [llm.context()]

    def submit(self):
        for _ in range(self.random.randint(1, 3)):
            prompt = self._ids()
            self.requests[self.llm.engine.submit(prompt, **self._settings())] = prompt

    def cancel(self):
        if self.requests:
            self.llm.engine.cancel(self.random.choice(list(self.requests)))

    def step(self):
        for _ in range(self.random.randint(1, 20)):
            for delta in self.llm.engine.step():
                if delta.finish_reason:
                    self._check(self.requests.pop(delta.request_id), delta.completion)

    def append(self):
        context = self._context()
        context.append(self._ids()[: self.length - len(context.token_ids)])

    def generate(self):
        context = self._context()
        if 0 < len(before := context.token_ids) < self.length:
            self._check(before, context.generate(**self._settings()))

    def logits(self):
        if tokens := (context := self._context()).token_ids:
            self._assert_close(context.logits(), self.cold.logits(tokens)[-1])

    def rewind(self):
        context = self._context()
        context.rewind(self.random.randint(0, len(context.token_ids)))

    def fork(self):
        self._keep(self._context().fork())

    def save_and_restore(self):
        self._context().save(self.file)
        self._keep(self.llm.restore(self.file))

    def _ids(self):
        """Few are different, so that prefixes are shared."""
        count = self.random.choice([1, 2, 20, 31, 32, 33, 40, self.length - 9, self.length - 1])
        return random.Random(self.random.randrange(2)).choices(range(VOCAB), k=count)

    def _settings(self):
        return SAMPLED | {
            "max_tokens": self.random.randint(1, 40),
            "seed": self.random.randrange(9),
        }

    def _context(self):
        return self.random.choice(self.contexts)

    def _keep(self, context):
        self.contexts.append(context)
        if len(self.contexts) > 3:
            self.contexts.pop(self.random.randrange(4)).close()

    def _check(self, prompt, completion):
        assert completion.finish_reason != "error"
        if new := completion.token_ids:
            expected = self.cold.score((prompt + new)[: self.length])[len(prompt) - 1 :]
            got = [each.logprob for each in completion.logprobs]
            self._assert_close(got[: len(expected)], expected)

    def _assert_close(self, got, expected):
        np.testing.assert_allclose(got, expected, atol=self.tolerance, rtol=0)


def play(path, length, tolerance, sequences, file, seed, count):
    moves = [name for name in vars(Use) if not name.startswith("_")]
    with (
        cramped(path, length, sequences) as llm,
        LLM(path, rewrite=False, prefix_cache=False, threads=1) as cold,
    ):
        use, allocations = Use(llm, cold, length, tolerance, file, seed), llm.stats().kv_allocations
        for move in use.random.choices(moves, k=count):
            getattr(use, move)()
        while use.requests:
            use.step()
        assert llm.stats().kv_allocations == allocations
        return llm.stats()


@pytest.mark.parametrize("sequences", [1.3, 2.5])
@pytest.mark.parametrize(
    ("name", "runner", "length", "tolerance"),
    [
        ("genai-phi3-int4", "shared", 96, 5e-2),
        ("stacked-kv-misdeclared", "alternating", 96, 1e-3),
        ("static-cache", "static", 64, 1e-3),
    ],
)
def test_random_use(name, runner, length, tolerance, sequences, tmp_path):
    stats = play(DATA / name, length, tolerance, sequences, tmp_path / "saved", seed=0, count=80)
    assert stats.runner == runner
    assert stats.preemptions or sequences > 2


@pytest.fixture(scope="module")
def takes_hidden(tmp_path_factory):
    path = tmp_path_factory.mktemp("hidden") / "model.onnx"
    return path, export(Interface(hidden=True, width=HIDDEN), path)


def rows(count, seed):
    return np.random.default_rng(seed).standard_normal((count, HIDDEN), np.float32)


def test_embeddings_survive_forks_rewinds_files_and_the_loss_of_their_pages(takes_hidden, tmp_path):
    path, model = takes_hidden

    def extend(context, before, new):
        given = new.copy()
        got = context.append_embeddings(given)
        given[:] = 0  # the caller's array is its own again
        whole = np.concatenate([before, new])
        np.testing.assert_allclose(got, model.reference(whole)[len(before) :], atol=2e-4)
        return whole

    with cramped(path, POSITIONS, 1) as llm:
        context = llm.context()
        held = extend(context, rows(0, 0), rows(40, 1))
        fork = context.fork()
        forked = extend(fork, held, rows(30, 2))
        context.rewind(35)
        held = extend(context, held[:35], rows(35, 3))
        extend(llm.context(), rows(0, 0), rows(POSITIONS, 4))  # takes the others' pages
        extend(context, held, rows(2, 5))
        fork.save(tmp_path / "saved")
    with LLM(path, rewrite=False, threads=1) as llm:
        restored = llm.restore(tmp_path / "saved")
        extend(restored, forked, rows(3, 6))
        restored.rewind(10)
        extend(restored, forked[:10], rows(3, 7))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (np.zeros((2, HIDDEN + 1)), RequestError),
        (np.full((2, HIDDEN), np.nan), RequestError),
        (np.full((2, HIDDEN), np.inf), RequestError),
        ([[1.0] * HIDDEN, [1.0]], RequestError),
        ("text", RequestError),
        (None, RequestError),
        (np.zeros((POSITIONS, HIDDEN)), ContextOverflowError),
    ],
)
def test_bad_embeddings_leave_the_context_as_it_was(takes_hidden, bad, error):
    path, model = takes_hidden
    good = rows(5, 0)
    with LLM(path, rewrite=False, threads=1) as llm, llm.context() as context:
        context.append_embeddings(good[:3])
        with pytest.raises(error):
            context.append_embeddings(bad)
        got = context.append_embeddings(good[3:])
    np.testing.assert_allclose(got, model.reference(good)[3:], atol=2e-4)
