"""The sampler's biases and bans, against transformers' logits processors."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samplers import sampler
from test_sampler import INF
from transformers import NoRepeatNGramLogitsProcessor, SequenceBiasLogitsProcessor

from kvdecode.runtime import NO_TOKEN
from kvdecode.runtime.sampler import BanAt, NoRepeat, PhraseBias

token = st.integers(0, 2)
FALLING = np.array([3, 2, 1], np.float32)


def assert_as(processor, rule, prompt, generated):
    expected = processor(torch.tensor([prompt + generated]), torch.zeros(1, 3))[0].numpy()
    ours, biases = sampler(generated, prompt=prompt, temperature=0, rules=[rule]), np.zeros(3)
    for biased, amount in ours.biases(3).items():
        biases[biased] = amount
    assert biases.tolist() == expected.tolist()
    best = NO_TOKEN if expected.max() == -INF else np.argmax(FALLING + expected)
    assert ours.draw(FALLING) == best


@settings(max_examples=300)
@given(st.integers(1, 6), st.lists(token, min_size=1), st.lists(st.integers(0, 1), max_size=30))
def test_no_repeat(size, prompt, generated):
    assert_as(NoRepeatNGramLogitsProcessor(size), NoRepeat(size), prompt, generated)


phrases = st.lists(token, min_size=1, max_size=4).map(tuple)


@settings(max_examples=300)
@given(
    st.dictionaries(phrases, st.sampled_from([-INF, -2.0, 1.5]), min_size=1),
    st.lists(token, min_size=1, max_size=3),
    st.lists(token, max_size=3),
)
def test_phrase_bias(biases, prompt, generated):
    rule = PhraseBias(list(biases.items()))
    assert_as(SequenceBiasLogitsProcessor(biases), rule, prompt, generated)


def test_a_ban_holds_against_infinity_and_beyond_the_vocabulary():
    ours = sampler(temperature=0, rules=[BanAt(0, [0, 3, 99])])
    assert ours.draw(np.array([INF, 0, 1], np.float32)) == 2
    assert ours.biases(3) == {0: -INF}


def test_yielding_rules_give_way_only_if_they_leave_nothing():
    def draw(mask, firm, yielding):
        ours = sampler(temperature=0, rules=[BanAt(0, firm)], yielding_rules=[BanAt(0, yielding)])
        ours.allow(np.array([mask], np.uint8))
        return ours.draw(FALLING)

    assert draw(0b011, [], [0]) == 1
    assert draw(0b011, [], [0, 1]) == 0
    assert draw(0b011, [0], [1]) == 1
    assert draw(0b011, [0, 1], [2]) == NO_TOKEN
