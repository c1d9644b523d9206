"""One plan for all ranks, with a thread for each rank. tests/real_engines has two real ranks."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from specialized_decode.errors import UnsupportedError, unsupported_reason
from specialized_decode.integrations.plugin import agreement


class Group:
    def __init__(self, store, rank, size):
        self.get_group_store, self.rank, self.size = lambda: store, lambda: rank, lambda: size


def run(size, step, absent=()):
    """`step(rank, stage)` runs in each stage. Gives each rank's verdict, and the plan that it prepared."""
    store, prepared = dist.HashStore(), {}

    def one(rank):
        def describe():
            return step(rank, "describe") or str(rank).encode()

        def plan(descriptions):
            return step(rank, "plan") or b"+".join(descriptions) + f" by {rank}".encode()

        def prepare(content):
            prepared[rank] = step(rank, "prepare") or content

        return unsupported_reason(agreement.agree, Group(store, rank, size), describe, plan, prepare)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(one, set(range(size)) - set(absent))), prepared


def test_all_ranks_take_the_first_ones_plan_for_all_their_shapes():
    assert run(3, lambda *_: None) == ([None] * 3, dict.fromkeys(range(3), b"0+1+2 by 0"))


@pytest.mark.parametrize("seed", range(12))
def test_whatever_fails_and_whenever_all_ranks_give_one_reason(seed):
    draw = random.Random(seed)
    stages = [(rank, stage) for rank in range(4) for stage in ("describe", "prepare")] + [(0, "plan")]
    failing, delays = draw.sample(stages, draw.randint(1, 2)), {each: draw.random() / 20 for each in stages}

    def step(*at):
        time.sleep(delays[at])
        if at in failing:
            raise MemoryError(at[1])

    (verdict,) = set(run(4, step)[0])
    assert verdict in [f"on rank {rank}: {stage}" for rank, stage in failing]


def test_a_rank_without_the_plug_in_or_a_late_one_leaves_all_stock(monkeypatch):
    monkeypatch.setattr(agreement, "ARRIVAL_S", 0.1)
    for verdicts, prepared in (
        run(3, lambda *_: None, absent=[1]),
        run(3, lambda rank, _: time.sleep(0.6 * (rank == 1))),
    ):
        assert len(set(verdicts)) == 1 and "rank 1 gave no description" in verdicts[0] and not prepared


def test_one_rank_needs_no_group():
    prepared = []
    agreement.agree(None, lambda: b"a", lambda found: found[0], prepared.append)
    assert prepared == [b"a"]
    with pytest.raises(UnsupportedError, match=r"^division by zero$"):
        agreement.agree(None, lambda: 1 / 0, None, None)
