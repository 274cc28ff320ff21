"""The native sampler and log-probabilities, against numpy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samplers import NEUTRAL, sampler
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from kvdecode import RequestError
from kvdecode._core import RACE_COLUMNS
from kvdecode.runtime import NO_TOKEN, logprobs

INF = np.inf
SPREAD = np.random.default_rng(0).standard_normal(37, np.float32)
TIED = np.array([1, 2, -INF, 2, 1, 2, 0, 1, -INF], np.float32)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def distribution(logits, generated=(), **chosen):
    """Bias, penalties, min_tokens, temperature, top-k, top-p, min-p. Ties go to the lower id."""
    s, x = NEUTRAL | chosen, logits.astype(np.float64)
    for token, bias in s["logit_bias"].items():
        x[token] += bias
    seen = list({*s["prompt"], *generated})
    x[seen] *= s["repetition_penalty"] ** -np.sign(x[seen])
    counts = np.bincount(np.array(generated, int), minlength=len(x))
    x -= s["presence_penalty"] * (counts > 0) + s["frequency_penalty"] * counts
    if len(generated) < s["min_tokens"]:
        x[s["stop_ids"]] = -INF

    order = np.argsort(-x, kind="stable")[: s["top_k"] or None]
    p = softmax(x[order] / s["temperature"])
    p *= (np.cumsum(p) - p < s["top_p"]) & (p >= s["min_p"] * p[0])
    return np.bincount(order, p / p.sum(), len(x))


def assert_follows(draws, expected):
    counts = np.bincount(draws, minlength=len(expected))
    possible = expected > 0
    assert counts[~possible].sum() == 0
    assert counts[expected * len(draws) > 15].all()
    if possible.sum() > 1:
        assert chisquare(counts[possible], expected[possible] * len(draws)).pvalue > 1e-4


HISTORY = {"prompt": [6, 7, 12, 6], "generated": [19, 19, 19, 7, 21, 3]}


@pytest.mark.parametrize("logits", [SPREAD, np.resize(TIED, 37)], ids=["spread", "tied"])
@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 1e29},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 36},
        {"top_k": 2**31},
        {"top_p": 1e-9},
        {"top_p": 0.6},
        {"top_p": 0.97},
        {"min_p": 0.3},
        {"min_p": 1.0},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.4},
        {"repetition_penalty": 2.5, **HISTORY},
        {"presence_penalty": 1.5, **HISTORY},
        {"frequency_penalty": -0.7, **HISTORY},
        {"logit_bias": {0: 3.0, 36: 2.0, 19: -INF}, "top_k": 6},
        {"min_tokens": 7, "stop_ids": [1, 6], **HISTORY},
        {"min_tokens": 6, "stop_ids": [1, 6], **HISTORY},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(isa, logits, chosen):
    draws = [sampler(seed=seed, **chosen).draw(logits) for seed in range(3000)]
    assert_follows(draws, distribution(logits, **chosen))


@pytest.mark.parametrize("top_p", [0.3, 0.9])
def test_the_nucleus_of_a_real_vocabulary_is_exact(isa, top_p):
    rng = np.random.default_rng(1)
    logits = rng.standard_normal(50_257, np.float32)
    logits[rng.choice(len(logits), 30, replace=False)] = 11 + rng.random(30)
    draws = [sampler(seed=seed, top_p=top_p).draw(logits) for seed in range(600)]
    assert_follows(draws, distribution(logits, top_p=top_p))


@pytest.mark.parametrize("chosen", [{}, {"top_p": 0.9}, {"top_k": 50}, {"min_p": 0.1}], ids=str)
def test_tokens_that_share_a_column_or_a_row_of_the_race_keep_their_odds(chosen):
    ids = np.add.outer(RACE_COLUMNS * np.arange(4), [0, 1, 5]).ravel()
    logits = np.full(ids[-1] + 1, -INF, np.float32)
    logits[ids] = SPREAD[: len(ids)]
    draws = [sampler(seed=seed, **chosen).draw(logits) for seed in range(10_000)]
    assert_follows(draws, distribution(logits, **chosen))


@pytest.mark.parametrize("coarse", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95, 0.999])
def test_a_wide_nucleus_ends_at_the_right_token(isa, top_p, coarse):
    """It draws as if all other tokens were ruled out, which shows a token too many or few."""
    logits = np.random.default_rng(2).standard_normal(1501, np.float32) * 0.7
    logits = logits.round(1) if coarse else logits
    cut = np.where(distribution(logits, top_p=top_p) > 0, logits, -INF)
    for seed in range(3000):
        assert sampler(seed=seed, top_p=top_p).draw(logits) == sampler(seed=seed).draw(cut)


@pytest.mark.parametrize("chosen", [{}, {"top_p": 0.9}], ids=str)
def test_like_logits_mostly_draw_the_same_token(chosen):
    """One race for all tokens would agree at least (1 - d) / (1 + d) of the time, at distance d."""
    rng = np.random.default_rng(3)
    same, bounds = [], []
    for seed in range(400):
        target = 3 * rng.standard_normal(5000, np.float32)
        draft = target + 0.3 * rng.standard_normal(5000, np.float32)
        distance = abs(distribution(target, **chosen) - distribution(draft, **chosen)).sum() / 2
        bounds.append((1 - distance) / (1 + distance))
        draw = sampler(seed=seed, **chosen).draw
        same.append(draw(target) == draw(draft))
    assert np.mean(same) > np.mean(bounds) > 0.75


def test_neighbouring_positions_and_seeds_draw_independently():
    flat = np.zeros(4, np.float32)
    grid = np.array(
        [[sampler([0] * at, seed=seed).draw(flat) for at in range(70)] for seed in range(70)]
    )
    for first, second in [
        (grid[:, 0::2], grid[:, 1::2]),
        (grid[0::2], grid[1::2]),
        (grid[0::2, 1:], grid[1::2, :-1]),
    ]:
        assert_follows((4 * first + second).ravel(), np.full(16, 1 / 16))


def test_a_draw_depends_on_the_position_however_it_was_reached():
    logits = SPREAD.copy()
    for seed in range(50):
        resumed = sampler(prompt=[1, 2, 3], seed=seed, logit_bias={0: 1.0})
        straight = sampler([2, 3], prompt=[1], seed=seed, logit_bias={0: 1.0})
        assert resumed.draw(logits) == straight.draw(logits) == straight.draw(logits)
    np.testing.assert_array_equal(logits, SPREAD)


rows = st.lists(st.sampled_from([-INF, -90.0, -1.5, 0.0, 0.25, 7.0]), min_size=1, max_size=70)


@with_fixtures
@given(rows)
def test_greedy_takes_the_first_best_token(isa, row):
    expected = np.argmax(row) if max(row) > -INF else NO_TOKEN
    for chosen in ({"temperature": 0.0}, {"top_k": 1}, {"top_p": 1e-9}):
        assert sampler(**chosen).draw(np.array(row, np.float32)) == expected


@pytest.mark.parametrize("temperature", [0.0, 1e-320, 1.0])
def test_extreme_logits(isa, temperature):
    draw = sampler(temperature=temperature).draw
    for place in range(len(SPREAD)):
        for value, expected in [(np.nan, NO_TOKEN), (INF, place), (3e38, place)]:
            logits = SPREAD.copy()
            logits[place] = value
            assert draw(logits) == expected


@with_fixtures
@given(rows, st.integers(0, 80))
def test_logprobs_match_numpy(isa, row, count):
    logits = np.array([*row, 1, 2], np.float32)
    expected = log_softmax(logits.astype(np.float64))
    own, top = logprobs(logits, 0, count)
    best = np.argsort(-logits, kind="stable")[:count].tolist()
    assert [token for token, _ in top] == best
    np.testing.assert_allclose([own, *dict(top).values()], expected[[0, *best]], atol=2e-6)


def test_logprobs_stay_accurate_over_a_large_vocabulary(isa):
    logits = np.random.default_rng(0).standard_normal(262_147, np.float32) - 300
    expected = log_softmax(logits.astype(np.float64))[-1]
    assert logprobs(logits, len(logits) - 1, 0)[0] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("logits", "token"),
    [([], 0), ([[1, 2]], 0), ([1, 2], 2), ([1, 2], -1), ([1, np.nan], 0), ([1, INF], 0)],
)
def test_logprobs_refuse_bad_input(logits, token):
    with pytest.raises(RequestError):
        logprobs(np.array(logits, np.float32), token, 1)
