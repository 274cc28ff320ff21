"""Any order of calls on a small pool gives what each would give cold and alone."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from small_engines import REPETITIVE, SAMPLED, assert_idle, audit, cold, cramped, ids, small

LENGTH = 128
lengths = st.sampled_from([1, 2, 20, 31, 32, 33, 63, 64, 65, 96, 120, 127])
prompts = st.builds(ids, lengths, st.integers(0, 2))  # few seeds, so that prefixes are shared
picks = st.integers(0, 99)
with_context = precondition(lambda self: self.contexts)


@pytest.mark.parametrize("drafter", [None, "ngram", "model", "self"])
@pytest.mark.parametrize("kind", ["dense", "recurrent", "windowed"])
def test_random_use(request, cousin, tmp_path, kind, drafter):
    folder = request.getfixturevalue("folder" if kind == "dense" else kind)
    alone = cold(folder, LENGTH)
    draft = cousin if kind == "dense" else request.getfixturevalue(f"{kind}_cousin")
    options = {"max_length": LENGTH, "speculate": draft if drafter == "model" else drafter}
    load = small if kind == "dense" else cramped
    sampled = REPETITIVE if drafter == "ngram" else SAMPLED
    totals = []

    class Use(RuleBasedStateMachine):
        @initialize(
            pages=st.integers(4, 7), chunk=st.sampled_from([16, 50, 512]), reuse=st.booleans()
        )
        def load(self, pages, chunk, reuse):
            self.llm = load(folder, pages, chunk, max_batch=3, prefix_cache=reuse, **options)
            self.requests, self.cancelled = {}, set()
            self.contexts = [(self.llm.context(), [])]

        def pick(self, index):
            return self.contexts[index % len(self.contexts)]

        @rule(batch=st.lists(prompts, min_size=1, max_size=3), count=lengths, scored=st.booleans())
        def submit(self, batch, count, scored):
            params = sampled | {"max_tokens": count, "overflow": "shift" if count % 2 else "stop"}
            params["prompt_logprobs"] = 1 if scored else None
            for prompt in batch:
                request = self.llm.engine.submit(prompt, **params)
                self.requests[request] = alone.generate(prompt, **params), []

        @precondition(lambda self: self.requests)
        @rule(index=picks)
        def cancel(self, index):
            request = list(self.requests)[index % len(self.requests)]
            self.llm.engine.cancel(request)
            self.cancelled.add(request)

        @rule(count=st.integers(1, 20))
        def step(self, count):
            for _ in range(count):
                for delta in self.llm.engine.step():
                    expected, seen = self.requests[delta.request_id]
                    seen += delta.token_ids
                    assert seen == expected.token_ids[: len(seen)]
                    if delta.finish_reason == "cancelled":
                        assert delta.request_id in self.cancelled
                    elif delta.finish_reason:
                        assert seen == delta.completion.token_ids == expected.token_ids
                        assert delta.completion.prompt_logprobs == expected.prompt_logprobs
                    if delta.finish_reason:
                        del self.requests[delta.request_id]
                audit(self.llm)

        @rule(prompt=prompts)
        def open(self, prompt):
            self.contexts.append((self.llm.context(), []))
            self.append(-1, prompt)

        @with_context
        @rule(index=picks, prompt=prompts)
        def append(self, index, prompt):
            context, tokens = self.pick(index)
            prompt = prompt[: LENGTH - len(tokens)]
            context.append(prompt)
            tokens += prompt

        @with_context
        @rule(index=picks, count=st.integers(1, 40), streamed=st.booleans())
        def generate(self, index, count, streamed):
            context, tokens = self.pick(index)
            if not 0 < len(tokens) < LENGTH:
                return
            expected = alone.generate(tokens, max_tokens=count, **sampled).token_ids
            if streamed:
                stream = context.stream(**sampled)
                assert [next(stream).token_ids[0] for _ in expected] == expected
                self.step(3)  # the stream runs ahead of its reader
                stream.close()
            else:
                assert context.generate(max_tokens=count, **sampled).token_ids == expected
            tokens += expected

        @with_context
        @rule(index=picks)
        def logits(self, index):
            context, tokens = self.pick(index)
            assert context.logits().tobytes() == alone.logits(tokens)[-1].tobytes()

        @with_context
        @rule(index=picks)
        def fork(self, index):
            context, tokens = self.pick(index)
            self.contexts.append((context.fork(), tokens.copy()))

        @with_context
        @rule(index=picks, length=lengths)
        def rewind(self, index, length):
            context, tokens = self.pick(index)
            del tokens[length - 1 :]
            context.rewind(len(tokens))

        @with_context
        @rule(index=picks)
        def save_and_restore(self, index):
            context, tokens = self.pick(index)
            context.save(tmp_path / "saved")
            self.contexts.append((self.llm.restore(tmp_path / "saved"), tokens.copy()))

        @with_context
        @rule(index=picks)
        def close(self, index):
            self.contexts.pop(index % len(self.contexts))[0].close()

        @invariant()
        def the_books_balance(self):
            assert all(context.token_ids == tokens for context, tokens in self.contexts)
            audit(self.llm)

        def teardown(self):
            if not hasattr(self, "llm"):
                return
            while self.llm.engine.pending:
                self.step(1)
            assert not self.requests
            while self.contexts:
                self.logits(0)
                self.close(0)
            assert_idle(self.llm)
            totals.append(self.llm.stats())

    examples = 20 if drafter else 40
    run_state_machine_as_test(Use, settings=settings(max_examples=examples, stateful_step_count=30))
    if drafter:
        assert any(s.preemptions and 0 < s.accepted_tokens < s.drafted_tokens for s in totals)
