"""The sampling kernel and its reference, against transformers' processors."""

import dataclasses
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from specialized_decode import SamplingParams
from specialized_decode.kernels import tokens as fused
from specialized_decode.operands import DecodeMetadata
from specialized_decode.reference import tokens as plain
from specialized_decode.sampler import NO_TOKEN, OutputRing, Sampler

from ..tensors import NAN, random


def params(temperature=1.0, **fields):
    return SamplingParams(temperature=temperature, **fields)


def processed(logits, own, prompt=(), generated=()):
    """What transformers' processors make of the logits, with OpenAI's formula for its two penalties."""

    def penalize(ids, scores):
        for token, count in Counter(generated).items():
            scores[0, token] -= own.presence_penalty + count * own.frequency_penalty
        return scores

    biases = [[[token], value] for token, value in (own.logit_bias or {}).items()]
    processors = transformers.LogitsProcessorList(
        [
            *([transformers.SequenceBiasLogitsProcessor({tuple(k): v for k, v in biases})] if biases else []),
            transformers.RepetitionPenaltyLogitsProcessor(own.repetition_penalty),
            penalize,
            transformers.TemperatureLogitsWarper(own.temperature or 1.0),
            transformers.TopKLogitsWarper(own.top_k or len(logits)),
            *[transformers.TopPLogitsWarper(own.top_p)] * (own.top_p < 1),
            transformers.MinPLogitsWarper(own.min_p),
        ]
    )
    return processors(torch.tensor([[*prompt, *generated]], dtype=torch.long), logits.float().cpu()[None])[0]


def chances(*arguments):
    return processed(*arguments).double().softmax(0)


def step(advance, logits, sampler, slots, positions, tokens=None, width=1, logprobs=None):
    inputs = torch.tensor(
        [tokens or [0] * len(slots), slots, positions], dtype=torch.int32, device=logits.device
    )
    ring = OutputRing.empty(len(slots), logits.device, pinned=True)
    ring.tokens.fill_(-5)
    advance(logits, sampler, inputs[0], DecodeMetadata(inputs[1], inputs[2], width), ring)
    inputs = inputs.tolist()
    return ring.read(positions, [logprobs] * len(slots)), inputs


def draw(advance, logits, own, count, prompt=(), generated=(), seed=0):
    """One slot at so many positions, each of which starts from the same counts."""
    sampler = Sampler(1, logits.shape[-1], logits.device)
    sampler.load(0, dataclasses.replace(own, seed=seed), 0, prompt, generated)
    sampler.params, sampler.marks, sampler.biases = (
        each.repeat(count, 1) for each in (sampler.params, sampler.marks, sampler.biases)
    )
    choices, inputs = step(advance, logits.expand(count, -1), sampler, [*range(count)], [*range(count)])
    assert inputs == [[each.token for each in choices], [*range(count)], [*range(1, count + 1)]]
    return torch.tensor(inputs[0])


def assert_drawn_from(tokens, expected):
    """Nothing impossible, and Pearson's test over runs of tokens of falling chance.

    That fails once in a million by luck.
    """
    assert expected[tokens].all()
    ranked, order = expected.sort(descending=True)
    bins = ((ranked.cumsum(0) - ranked) * min(len(tokens) // 25, 100)).long()
    observed = bins.bincount(tokens.bincount(minlength=len(expected))[order].double())
    wanted = bins.bincount(ranked) * len(tokens)
    statistic = ((observed - wanted)[wanted > 0].square() / wanted[wanted > 0]).sum()
    assert torch.special.gammaincc(((wanted > 0).sum().double() - 1).clamp_min(1) / 2, statistic / 2) > 1e-6


PARAMS = {
    "plain": params(),
    "top-k and top-p": params(0.6, top_k=20, top_p=0.95),
    "top-k": params(1.5, top_k=5),
    "top-p": params(1.3, top_p=0.5),
    "min-p": params(2, min_p=0.2),
    "all": params(
        3,
        top_k=12,
        top_p=0.6,
        min_p=0.1,
        repetition_penalty=1.7,
        presence_penalty=0.4,
        frequency_penalty=-0.3,
    ),
    "too many to list": params(4, top_k=600, top_p=0.9),
    "top-p of 0": params(top_p=0),
}


def case(device, vocabulary, name):
    logits, own = random(vocabulary, device=device, scale=1.5), PARAMS[name]
    best = torch.randperm(vocabulary)[:40].tolist()
    logits[best] = (9 - torch.arange(40, device=device) / 8).bfloat16()
    logits[logits.argsort()[: vocabulary // 2]] = (
        -torch.inf if own.top_k == 600 and vocabulary < 1000 else -30
    )
    if own.has_penalty:
        own = dataclasses.replace(own, logit_bias={best[1]: -math.inf, best[2]: 0.7, best[30]: 4.1})
    return logits, own, best[:9:2], [best[3], best[3], best[4]]


def check_distribution(advance, device, vocabulary, name, count):
    logits, own, *history = case(device, vocabulary, name)
    tokens, expected = draw(advance, logits, own, count, *history), chances(logits, own, *history)
    if own.top_p < 1:  # which of some equal logits top-p keeps is up to torch's sort
        same = logits.cpu().unique(return_inverse=True)[1]
        tokens, expected = same[tokens], same.bincount(expected)
    assert_drawn_from(tokens, expected)


@pytest.mark.parametrize("name", PARAMS)
def test_the_kernels_distribution_is_transformers(device, name):
    check_distribution(fused.advance_sampled, device, 776, name, 20000 if device.type == "cuda" else 150)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PARAMS)
@pytest.mark.parametrize("vocabulary", [50257, 248320])
def test_the_distribution_over_a_real_vocabulary(vocabulary, name):
    check_distribution(fused.advance_sampled, torch.device("cuda", 0), vocabulary, name, 2000)


@pytest.mark.parametrize("name", PARAMS)
def test_the_references_distribution_is_transformers(name):
    check_distribution(plain.advance_sampled, "cpu", 776, name, 2000)


def test_the_statistical_test_sees_a_temperature_that_is_a_fifth_off():
    logits = random(776, device="cpu", scale=2)
    with pytest.raises(AssertionError):
        assert_drawn_from(draw(plain.advance_sampled, logits, params(1.2), 2000), chances(logits, params()))


@pytest.mark.parametrize("name", PARAMS)
@pytest.mark.parametrize("vocabulary", [8200, 9001])
def test_a_cluster_draws_the_references_tokens_whoever_applies_the_filters(device, vocabulary, name):
    logits, own, *history = case(device, vocabulary, name)
    count = 6 if device.type == "cuda" else 2
    tokens = draw(fused.advance_sampled, logits, own, count, *history, seed=-3)
    assert torch.equal(tokens, draw(plain.advance_sampled, logits.cpu(), own, count, *history, seed=-3))
    scores = processed(logits, own, *history).to(device)
    assert torch.equal(tokens, draw(fused.advance_sampled, scores, params(), count, seed=-3))


@pytest.mark.parametrize("name", ["top-k and top-p", "all"])
def test_one_block_draws_the_same(device, before_hopper, name):
    logits, own, *history = case(device, 8200, name)
    tokens = draw(fused.advance_sampled, logits, own, 4, *history)
    assert torch.equal(tokens, draw(plain.advance_sampled, logits.cpu(), own, 4, *history))


@pytest.mark.parametrize("vocabulary", [77, 9000])
def test_ties_at_the_kth_logit_all_stay_and_top_p_keeps_only_some(device, vocabulary):
    logits = torch.zeros(vocabulary, device=device, dtype=torch.bfloat16)  # more ties than the list holds
    assert len(draw(fused.advance_sampled, logits, params(top_k=2), 8).unique()) > 4
    assert (draw(fused.advance_sampled, logits, params(top_p=0.25), 8) >= vocabulary * 3 // 4).all()


@pytest.mark.parametrize(
    "advance", [fused.advance_sampled, plain.advance_sampled], ids=["kernel", "reference"]
)
@pytest.mark.parametrize("vocabulary", [7, 499, 70000])
def test_greedy_steps_count_their_tokens_and_a_draft_counts_its_own(device, advance, vocabulary):
    logits = random(vocabulary, device=device)
    logits[[0, 1, 2, 3, -1]] = torch.tensor([20, 30, 12, 25, 12], device=device, dtype=torch.bfloat16)
    own = params(0, repetition_penalty=1.25, frequency_penalty=3, logit_bias={1: -math.inf})
    early = dataclasses.replace(own, logit_bias={1: -math.inf, 3: -math.inf})
    expected = []
    for index in range(7):
        expected.append(int(processed(logits, early if index < 5 else own, [0], expected).argmax()))
    assert expected == [0, 0, 2, vocabulary - 1, 0, 3, 3]
    own, sampler = (
        dataclasses.replace(own, stop_token_ids=[3, 10**6], min_new_tokens=5),
        Sampler(2, vocabulary, device),
    )
    sampler.load(1, own, 10, [0])
    found = [step(advance, logits[None], sampler, [1], [10 + index])[0][0].token for index in range(7)]
    sampler.load(1, own, 10, [0], expected[:3])
    drafted, inputs = step(
        advance, logits.expand(4, -1), sampler, [1] * 4, [13, 14, 15, 16], expected[2:6], 4
    )
    assert (
        found == expected and [each.token for each in drafted] == expected[3:] and inputs[0] == expected[2:6]
    )


@pytest.mark.parametrize(
    "advance", [fused.advance_sampled, plain.advance_sampled], ids=["kernel", "reference"]
)
@pytest.mark.parametrize(("vocabulary", "count"), [(499, 20), (9000, 3), (9000, 0)])
def test_log_probabilities_are_those_of_the_models_own_logits(device, advance, vocabulary, count):
    logits, sampler = random(2, vocabulary, device=device, scale=3), Sampler(2, vocabulary, device)
    for slot in range(2):
        sampler.load(slot, params(2.0 * slot, top_k=50, logit_bias={5: 9}, logprobs=count), 0)
    choices, _ = step(advance, logits, sampler, [0, 1], [6, 3], logprobs=count)
    for choice, expected in zip(choices, logits.double().log_softmax(1).cpu(), strict=True):
        ranked, order = expected.sort(descending=True, stable=True)
        assert choice.logprob == pytest.approx(float(expected[choice.token]), abs=1e-4)
        assert [*choice.top_logprobs] == order[:count].tolist()
        assert [*choice.top_logprobs.values()] == pytest.approx(ranked[:count].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "own", [params(), params(0), params(top_k=3, top_p=0.5)], ids=["plain", "greedy", "top"]
)
@pytest.mark.parametrize("vocabulary", [264, 8200])
def test_logits_that_are_not_finite_give_the_argmax_and_no_sample(device, own, vocabulary):
    logits = random(5, vocabulary, device=device)
    logits[0], logits[1], logits[2, 7], logits[3, 200] = NAN, -torch.inf, torch.inf, NAN
    logits[4, 1:] = -torch.inf
    expected = [*[NO_TOKEN] * 4, 0] if own.temperature else logits.argmax(1).tolist()
    (sampler := Sampler(1, vocabulary, device)).load(0, own, 0)
    for advance in (fused.advance_sampled, plain.advance_sampled):
        choices, inputs = step(advance, logits, sampler, [0] * 5, [0] * 5)
        assert [each.token for each in choices] == expected and min(inputs[0]) >= 0


def test_seed_and_index_alone_decide_the_draw_and_padding_is_skipped(device):
    logits, sampler = random(2000, device=device).expand(5, -1), Sampler(4, 2000, device)
    for slot, (seed, origin) in enumerate([(5, 0), (6, 0), (5, 70), (5, 1)]):
        sampler.load(slot, params(top_k=100, top_p=0.9, seed=seed), origin)
    choices, inputs = step(fused.advance_sampled, logits, sampler, [0, 1, 2, 3, -1], [3, 3, 73, 3, 3])
    tokens = [each.token for each in choices]
    assert tokens[0] == tokens[2] and len(set(tokens[:4])) == 3
    assert tokens[4] == -5 and inputs[2] == [4, 4, 74, 4, 3]


@pytest.mark.parametrize(
    "own",
    [params(0), params(seed=3), params(top_k=20, top_p=0.7, logit_bias={0: 50, 1: 2})],
    ids=["greedy", "plain", "top"],
)
@pytest.mark.parametrize(("vocabulary", "share"), [(499, 0.5), (8200, 0.001), (8200, 0.9)])
def test_a_token_mask_draws_as_if_the_other_logits_were_minus_infinity(device, own, vocabulary, share):
    logits, allowed = random(4, vocabulary, device=device, scale=3), torch.rand(vocabulary) < share
    allowed[0], allowed[-1] = False, True
    sampler = Sampler(2, vocabulary, device)
    sampler.load(0, own, 0)
    sampler.load(1, own, 0, masked=True)
    sampler.allow(1, np.packbits(allowed.numpy(), bitorder="little").tobytes() + bytes(4))
    banned = logits.masked_fill(~allowed.to(device), -torch.inf)
    for advance in (fused.advance_sampled, plain.advance_sampled):
        for row in range(4):
            choices, _ = step(advance, torch.stack([banned[row], logits[row]]), sampler, [0, 1], [row] * 2)
            assert choices[0].token == choices[1].token and allowed[choices[1].token]
