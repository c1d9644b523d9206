"""The sampling kernel and its reference, against transformers' processors."""

import pytest
import torch
import transformers

from specialized_decode.kernels import tokens as fused
from specialized_decode.operands import NO_TOKEN, DecodeMetadata, Mark, Sampler, Settings
from specialized_decode.reference import tokens as plain

from ..tensors import NAN, random


def chances(logits, settings, seen=(), banned=()):
    """What transformers' `generate` would draw from."""
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(settings.penalty)),
            transformers.SuppressTokensLogitsProcessor(list(banned)),
            transformers.TemperatureLogitsWarper(float(settings.temperature or 1)),
            transformers.TopKLogitsWarper(int(settings.top_k) or len(logits)),
            *[transformers.TopPLogitsWarper(settings.top_p)] * (settings.top_p < 1),
            transformers.MinPLogitsWarper(settings.min_p),
        ]
    )
    return (
        processors(torch.tensor([seen], dtype=torch.long), logits.float().cpu()[None])[0].double().softmax(0)
    )


def draw(feed, logits, settings, count, seen=(), marked=None, *, seeds=None, position=0):
    device, sampler = logits.device, Sampler(count, logits.shape[-1], logits.device)
    sampler.load(settings, seeds or range(count), [seen] * count, marked or {})
    tokens, slots, positions = torch.tensor([[-5], [0], [position]], dtype=torch.int32, device=device).repeat(
        1, count
    )
    output_ring = torch.full((4, count), -1, dtype=torch.int32, pin_memory=logits.is_cuda)
    feed(logits.expand(count, -1), sampler, tokens, DecodeMetadata(slots, positions), output_ring)
    assert (positions == position + 1).all() and torch.equal(tokens.cpu(), output_ring[position % 4])
    return tokens.cpu().long(), slots.cpu(), sampler


def assert_drawn_from(tokens, expected):
    """Nothing impossible; and Pearson's test, over runs of tokens of falling chance, which fails once in a
    million by luck.
    """
    assert expected[tokens].all()
    ranked, order = expected.sort(descending=True)
    bins = ((ranked.cumsum(0) - ranked) * min(len(tokens) // 25, 100)).long()
    observed = bins.bincount(tokens.bincount(minlength=len(expected))[order].double())
    wanted = bins.bincount(ranked) * len(tokens)
    statistic = ((observed - wanted)[wanted > 0].square() / wanted[wanted > 0]).sum()
    assert torch.special.gammaincc(((wanted > 0).sum().double() - 1).clamp_min(1) / 2, statistic / 2) > 1e-6


SETTINGS = [
    Settings(),
    Settings(0.6, top_k=20, top_p=0.95),
    Settings(1.5, top_k=5),
    Settings(1.3, top_p=0.5),
    Settings(2, min_p=0.2),
    Settings(3, top_k=12, top_p=0.6, min_p=0.1, penalty=1.7),
    Settings(4, top_k=600, top_p=0.9),  # too many to list
    Settings(top_p=0),
]


def check_distribution(feed, device, vocabulary, settings, count):
    logits = random(vocabulary, device=device, scale=1.5)
    best = torch.randperm(vocabulary)[:40]
    logits[best] = (9 - torch.arange(40, device=device) / 8).bfloat16()
    logits[logits.argsort()[: vocabulary // 2]] = (
        -torch.inf if settings.top_k == 600 and vocabulary < 1000 else -30
    )
    seen, banned = best[:9:2].tolist(), best[1:2].tolist() if settings.penalty != 1 else []
    tokens, _, _ = draw(feed, logits, settings, count, seen, {Mark.BANNED: banned})
    expected = chances(logits, settings, seen, banned)
    if settings.top_p < 1:  # which of some equal logits top-p keeps is up to torch's sort
        same = logits.cpu().unique(return_inverse=True)[1]
        tokens, expected = same[tokens], same.bincount(expected)
    assert_drawn_from(tokens, expected)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution_is_transformers(device, settings):
    check_distribution(fused.advance_sampled, device, 776, settings, 20000 if device.type == "cuda" else 250)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("vocabulary", [50257, 248320])
def test_the_distribution_at_full_size(settings, vocabulary):
    check_distribution(fused.advance_sampled, torch.device("cuda", 0), vocabulary, settings, 4000)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_references_distribution_is_transformers(settings):
    check_distribution(plain.advance_sampled, "cpu", 776, settings, 2000)


def test_the_statistical_test_sees_a_temperature_that_is_a_fifth_off():
    logits = random(776, device="cpu", scale=2)
    with pytest.raises(AssertionError):
        assert_drawn_from(
            draw(plain.advance_sampled, logits, Settings(1.2), 2000)[0], chances(logits, Settings())
        )


@pytest.mark.parametrize("vocabulary", [77, 9000])
def test_ties_at_the_kth_logit_all_stay_and_top_p_keeps_only_some(device, vocabulary):
    logits = torch.zeros(vocabulary, device=device, dtype=torch.bfloat16)  # more ties than the list holds
    assert len(draw(fused.advance_sampled, logits, Settings(top_k=2), 12)[0].unique()) > 4
    assert (draw(fused.advance_sampled, logits, Settings(top_p=0.25), 12)[0] >= vocabulary * 3 // 4).all()


@pytest.mark.parametrize("vocabulary", [5, 499, 9000, 70000])
def test_temperature_zero_is_the_argmax_after_penalty_and_bans(device, vocabulary):
    logits, settings = random(vocabulary, device=device), Settings(0, penalty=3)
    logits[[0, 1, 2, -1]] = torch.tensor([20, 19, 9, 9], device=device, dtype=torch.bfloat16)
    tokens, slots, sampler = draw(
        fused.advance_sampled, logits, settings, 1, [0], {Mark.BANNED: [1], Mark.STOPS: [2, 10**6]}
    )
    assert tokens.tolist() == [int(chances(logits, settings, [0], [1]).argmax())] == [
        2
    ] and slots.tolist() == [-1]
    assert sampler.marks[0, :3].tolist() == [Mark.SEEN, Mark.BANNED, Mark.STOPS | Mark.SEEN]


@pytest.mark.parametrize("settings", [Settings(), Settings(0), Settings(top_k=3, top_p=0.5)], ids=str)
def test_logits_that_are_not_finite_give_the_argmax_and_no_sample(device, settings):
    logits = random(5, 264, device=device)
    logits[0], logits[1], logits[2, 7], logits[3, 200], logits[4, 1:] = (
        NAN,
        -torch.inf,
        torch.inf,
        NAN,
        -torch.inf,
    )
    expected = [*[NO_TOKEN] * 4, 0] if settings.temperature else logits.argmax(1).tolist()
    for feed in (fused.advance_sampled, plain.advance_sampled):
        inputs, output_ring = (
            torch.zeros(3, 5, dtype=torch.int32, device=device),
            torch.zeros(4, 5, dtype=torch.int32, device=device),
        )
        (sampler := Sampler(5, 264, device)).load(settings, range(5), [], {})
        feed(logits, sampler, inputs[0], DecodeMetadata(inputs[1], inputs[2]), output_ring)
        assert output_ring[0].tolist() == expected and inputs[0].min() >= 0
        assert (inputs[1] < 0).tolist() == [token == NO_TOKEN for token in expected]


def test_seed_and_position_alone_decide_the_draw_and_padding_is_skipped(device):
    logits, settings = random(2000, device=device), Settings(top_k=100, top_p=0.9)
    first, again, later = (
        draw(fused.advance_sampled, logits, settings, 4, seeds=[5, 6, 5, 7], position=at)[0]
        for at in (3, 3, 4)
    )
    assert (
        torch.equal(first, again)
        and first[0] == first[2]
        and len(first.unique()) > 1
        and (first != later).any()
    )
    inputs, output_ring = (
        torch.tensor([[9], [-1], [2]], dtype=torch.int32, device=device),
        torch.zeros(4, 1, dtype=torch.int32, device=device),
    )
    fused.advance_sampled(
        logits[None], Sampler(1, 2000, device), inputs[0], DecodeMetadata(*inputs[1:]), output_ring
    )
    assert inputs.flatten().tolist() == [9, -1, 2] and not output_ring.any()
