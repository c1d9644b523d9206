"""A made-up plan, for tests that need no measurement."""

from dataclasses import replace

from specialized_decode.formats import Fp8, Int4, Nvfp4
from specialized_decode.plan import Choice, Confirmation, Environment, Plan, Trial
from specialized_decode.tactics import Packed, Shape, Skinny, SplitK, Stock, Stream, Wide

ENVIRONMENT = Environment("NVIDIA H100 80GB HBM3", 132, "13.0", "13.0", "2.11.0", "3.6.0", "0123456789abcdef")
SHAPE = Shape((512, 64), 1024, norm=True)


def make_up(shape=SHAPE, tokens=1, environment=ENVIRONMENT):
    trials = (
        Trial(Stock(), 6.5, 0.1, 0.002),
        Trial(Skinny(8, 8, 2), 3.25, 0.0, 0.002),
        Trial(SplitK(16, 1, 4, 2, 2), rejected="wrong"),
        Trial(Stream(64, 2, 3, 1, 2, 8, 3), 3.5, 0.1, 0.002),
        Trial(Wide(96, 4, 5), rejected="it needs the cutlass extra"),
    )
    return Plan(
        environment, [Choice(shape, tokens, Skinny(8, 8, 2), trials)], [Confirmation(tokens, 700.0, 1100.0)]
    )


def make_up_quantized():
    formats = Fp8(None, False, "bfloat16"), Int4(32, True), Nvfp4(512, divides=True)
    plans = [make_up(replace(SHAPE, quantized=each, plain_parts=1)) for each in formats]
    return Plan(ENVIRONMENT, [choice for each in (make_up(), *plans) for choice in each._choices.values()])


def make_up_packed():
    plain, tactic = make_up(), Packed(32, 8, 3)
    packed = Choice(
        replace(SHAPE, packed_rows=32),
        1,
        tactic,
        (Trial(Stock(), 6.5, 0.1, 0.002), Trial(tactic, 2.5, 0.0, 0.002)),
    )
    return Plan(ENVIRONMENT, [*plain._choices.values(), packed], plain._steps.values())
