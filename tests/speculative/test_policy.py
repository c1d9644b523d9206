import random

import pytest

from specialized_decode.speculative import policy
from specialized_decode.speculative.policy import Wish

COSTS = {1: 1.13, 2: 1.24, 3: 1.32, 5: 1.55, 7: 1.7}  # about those of a 4B model


def best_depth(*arguments):
    return policy.best_depth(*arguments)[0]


def gain(rate_at, costs=COSTS, tokens=2000, seed=0):
    """Over plain steps, where each draft is right with the chance that `rate_at` gives for its token."""
    chance, wish, depth, done, time = random.Random(seed), Wish(7), 0, 0, 0
    while done < tokens:
        depth = best_depth(costs, [wish], depth)
        accepted = next((index for index in range(depth) if chance.random() >= rate_at(done)), depth)
        wish.count(depth, accepted)
        done, time = done + 1 + accepted, time + costs.get(depth, 1)
    return done / time


@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.5, 0.8, 1])
def test_it_comes_close_to_the_best_fixed_depth(rate):
    best = max(1, *(sum(rate**index for index in range(depth + 1)) / cost for depth, cost in COSTS.items()))
    assert gain(lambda _: rate) > 0.97 * best


def test_a_short_call_whose_drafts_all_miss_loses_little():
    assert gain(lambda _: 0, tokens=256) > 0.985


def test_it_drafts_again_after_a_stretch_of_misses():
    assert gain(lambda token: 0.8 * (token > 300)) > 1.6


def test_rows_that_want_no_drafts_count_against_a_round():
    assert best_depth(COSTS, [Wish(7)], 0) > best_depth(COSTS, [Wish(7), *[None] * 7], 0) == 0


def test_a_wish_bounds_the_depth_or_fixes_it():
    assert best_depth({1: 1.01, 7: 1.02}, [Wish(1)], 0) == 1
    assert best_depth({}, [Wish(7), Wish(4, always=True)], 0) == 4 and best_depth({}, [Wish(7)], 3) == 0
