import random as chance

import pytest
import torch

from specialized_decode.engine.rounds import Limits
from specialized_decode.kernels import drafting
from specialized_decode.kernels.tokens import advance_sampled
from specialized_decode.operands import RECENT, DecodeMetadata, MtpNorms, Norm, RoundMetadata
from specialized_decode.reference import drafting as reference
from specialized_decode.sampler import NO_TOKEN, NOT_TAKEN, OutputRing, Sampler
from specialized_decode.sampling_params import SamplingParams

from ..tensors import error, in_fp64, on_cpu, random, same_bits


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def two_runs(device):
    """A run of rows that is longer than the ring, padding, and a short run."""
    slots, positions = [2] * 40 + [-1] + [0] * 3, [*range(5, 45), 0, 0, 1, 2]
    return DecodeMetadata(*integers([slots, positions], device))


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize(("hidden", "dtype"), [(120, torch.bfloat16), (2560, torch.float16)], ids=str)
def test_mtp_input(device, follows, hidden, dtype):
    def draw(*size):
        return random(*size, hidden, device=device, dtype=dtype)

    tokens, norms = (
        integers([*range(44)], device) % 9,
        MtpNorms(*(Norm(draw(), eps, True) for eps in (1, 2, 1))),
    )
    operands = tokens, draw(9), draw(44), draw(3, RECENT) if follows else None, two_runs(device), norms
    out = drafting.mtp_input(*operands)
    assert max(map(error, out, reference.mtp_input(*in_fp64(operands)))) < 2**-8 and not out[40].any()


def test_mtp_input_takes_embeddings_and_normed_states(device):
    embedded, states, weights = random(3, 44, 120, device=device)
    norms = MtpNorms(Norm(weights[0], 1, True), None, Norm(weights[1], 1, True))
    operands = None, embedded, states, None, two_runs(device), norms
    assert max(map(error, drafting.mtp_input(*operands), reference.mtp_input(*in_fp64(operands)))) < 2**-8


def test_the_latest_states_are_remembered(device):
    states, recent, rows = (
        random(44, 2568, device=device),
        random(3, RECENT, 2568, device=device),
        two_runs(device),
    )
    reference.remember(states, expected := recent.clone(), rows)
    drafting.remember(states, recent, rows)
    assert same_bits(recent, expected)


def test_a_tap_fills_its_columns(device):
    hidden, features = random(5, 2568, device=device), torch.zeros(5, 3, 2568, device=device).bfloat16()
    drafting.tap(hidden, features[:, 1])
    assert same_bits(features[:, 1], hidden) and not features[:, ::2].any()


@pytest.mark.parametrize(("width", "adds"), [(2, False), (8, True)])
def test_block_conv(device, width, adds):
    x, base, dynamic = (random(*size, device=device) for size in ((16, 264), (3, 264), (16, 2, 3, 33)))
    operands = x, base, dynamic[:, 1], width, random(16, 264, device=device) if adds else None
    assert error(drafting.block_conv(*operands), reference.block_conv(*in_fp64(operands))) < 2**-8


@pytest.mark.parametrize(("width", "depth"), [(2, 1), (8, 5), (16, 15)])
def test_rounds_of_random_drafts_choices_and_limits(device, width, depth):
    draws, count, taken = chance.Random(width), 9, set()
    limits = [
        Limits(
            draws.randint(6, 60), draws.choice([0, 2, 15, 15]), draws.choice([None, 0, 20]), [*range(3, 19)]
        )
        for _ in range(count)
    ]
    sequences = [[1] * count, [-1, *range(count - 1)], [5] * count, [0] * count]
    sampler = Sampler(count, 32, device)
    for slot in range(count):
        sampler.load(slot, SamplingParams(frequency_penalty=slot % 2), 0)
    sampler.marks.zero_()
    plain = Sampler(count, 32, torch.device("cpu"))
    plain.params.copy_(sampler.params), plain.marks.zero_()
    own = RoundMetadata(
        *(
            integers(each, device)
            for each in (sequences, [each.words() for each in limits], [[7] * count * width] * 3)
        )
    )
    twin, ring = RoundMetadata(*(each.cpu().clone() for each in own)), OutputRing.empty(count * width, device)
    expected = OutputRing(*(each.zero_().cpu().clone() for each in ring))
    for _ in range(6):
        drafts = integers(draws.choices([1, 2, NO_TOKEN], [20, 1, 1], k=depth * count), device).view(
            depth, -1
        )
        tokens = integers([draws.choices([1, 2, 18, NO_TOKEN], [60, 2, 1, 1], k=count * width)], device)
        choices = OutputRing(tokens, torch.randn(1, *ring.logprobs.shape[1:], device=device))
        drafting.spread(own, drafts), reference.spread(twin, drafts.cpu())
        assert torch.equal(own.rows.cpu(), twin.rows)
        accepted = drafting.accept(own, drafts, choices, sampler, ring).cpu()
        assert torch.equal(accepted, reference.accept(twin, drafts.cpu(), on_cpu(choices), plain, expected))
        for ours, theirs in ((own, twin), (ring, expected), ([sampler.marks], [plain.marks])):
            assert all(torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True))
        taken |= {*accepted[:, 2].tolist()}
    assert {0, 1} <= taken and max(taken) > depth / 2 and NOT_TAKEN in ring.tokens and plain.marks.any()


def test_a_guess_is_the_models_draw_and_is_not_counted(device):
    sampler, logits, found = Sampler(1, 512, device), random(1, 512, device=device), []
    sampler.load(0, SamplingParams(seed=3, presence_penalty=1), 0)
    for guesses in (True, False):
        tokens, slots, positions = integers([[0], [0], [4]], device)
        advance_sampled(
            logits, sampler, tokens, DecodeMetadata(slots, positions), OutputRing.empty(1, device), guesses
        )
        found.append((int(tokens), int(positions)))
        assert bool(sampler.marks.any()) != guesses
    assert found[0] == found[1]
