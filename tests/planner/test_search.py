import dataclasses
import random

import pytest
import torch

from specialized_decode.kernels import projection as kernels
from specialized_decode.plan import Choice, Trial
from specialized_decode.planner.candidates import candidates
from specialized_decode.planner.confirmation import confirm
from specialized_decode.planner.search import Subject, winner
from specialized_decode.planner.timing import Stopwatch, Timing, rotated
from specialized_decode.tactics import Shape, Skinny, SplitK, Stock, footprints

from ..gpus import GPUS
from ..kernels.test_projection import make
from .plans import SHAPE

FAST, STEADY = Skinny(8, 8, 2), Skinny(16, 4, 2)


@pytest.mark.parametrize(
    ("us", "spread", "expected"), [(99.5, 3, Stock()), (99.5, 0, Stock()), (95, 3, Stock()), (90, 3, FAST)]
)
def test_stock_is_kept_unless_clearly_beaten(us, spread, expected):
    assert (
        winner([Trial(Stock(), 100, spread), Trial(STEADY, rejected="wrong"), Trial(FAST, us, spread)])
        == expected
    )


def test_the_rotated_copies_of_a_small_weight_exceed_l2():
    copies = rotated(make((1024,), 1024, "cpu"), 50 * 2**20)
    assert len({copy.weights[0].data_ptr() for copy in copies}) * 2 * 2**20 >= 2 * 50 * 2**20


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("residual", [False, True])
def test_a_tactic_that_writes_half_its_output_is_rejected(monkeypatch, residual):
    project = kernels.project

    def lazy(x, projection, out, residual, *, tactic, **options):
        if tactic == FAST:
            projection = dataclasses.replace(projection, weights=(projection.weights[0][:256],))
        project(x, projection, out, residual, tactic=tactic, **options)

    monkeypatch.setattr(kernels, "project", lazy)
    trials = Subject(make((512,), 1024, "cuda", residual=residual), 1).try_all(
        [Stock(), STEADY, FAST], Stopwatch(torch.device("cuda", 0))
    )
    assert (
        trials[1].us > 0
        and trials[2].us is None
        and "its error is" in trials[2].rejected
        and winner(trials) != FAST
    )


@pytest.mark.parametrize(
    ("step_us", "expected"),
    [
        ({FAST: 128.8, STEADY: 120}, STEADY),
        ({FAST: 128.8, STEADY: 126}, Stock()),
        ({FAST: 110, STEADY: 120}, FAST),
    ],
)
def test_the_whole_step_overrules_a_projection_alone(step_us, expected):
    trials = (Trial(Stock(), 10, 0), Trial(FAST, 5, 0), Trial(STEADY, 5.5, 0))
    (choice,), step = confirm(
        {SHAPE: Choice(SHAPE, 1, FAST, trials)},
        1,
        lambda tactics: Timing(step_us.get(tactics.get(SHAPE), 124.6), 0.1),
        lambda: None,
    )
    assert choice.tactic == expected and choice.trials == trials
    assert (step.planned_us, step.stock_us) == (step_us.get(expected, 124.6), 124.6)


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_every_shape_has_stock_and_each_kernel_among_its_candidates(gpu):
    draw = random.Random(0)
    for _ in range(300):
        outputs, gated = (
            tuple(int(2 ** draw.uniform(0, 18)) for _ in range(draw.randint(1, 4))),
            draw.random() < 0.3,
        )
        inputs = draw.choice((8, 64)) * int(2 ** draw.uniform(0, 10))
        shape = Shape(outputs[:1] * 2 if gated else outputs, inputs, norm=draw.random() < 0.5, gated=gated)
        found = candidates(shape, tokens := draw.randint(1, 64), gpu)
        assert found[0] == Stock() and len(set(found)) == len(found)
        assert {type(tactic) for tactic in found} >= {SplitK, Skinny if tokens <= 8 else SplitK}
        assert all(tactic.shared_bytes(shape, tokens) <= footprints.most(gpu) for tactic in found[1:])
        for tactic in found:
            tactic.check(shape, tokens, gpu)
