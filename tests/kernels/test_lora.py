"""LoRA's terms in each projection kernel and behind stock GEMMs, against peft's formula in torch."""

import dataclasses
import random as draws

import pytest
import torch
import torch.nn.functional as F

from specialized_decode.formats import Fp8, Int4, Nvfp4
from specialized_decode.kernels import lora
from specialized_decode.matrices import values_of
from specialized_decode.operands import LowRank, Norm, Projection
from specialized_decode.ops.projection import project
from specialized_decode.tactics import Mixed, MixedWide, Packed, Skinny, SplitK, Stock, Stream, Wide

from ..matrices import quantized
from ..tensors import NAN, error, in_fp64, mapped, random, same_bits
from .test_packing import packed
from .test_projection import make, run, taken, with_torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TACTICS = [Skinny(20, 4, 3), SplitK(64, 2, 1, 4, 3), Stream(20, 1, 3, 1, 2, 4, 2), Wide(48, 2, 3)]


def adapted(projection, ranks, dtype=FP32):
    """Each term is as large as its weight's product."""
    shape, device = projection.shape, projection.weights[0].device

    def term(outputs, rank):
        a = random(rank, shape.inputs, device=device, dtype=dtype, scale=shape.inputs**-0.5)
        return LowRank(a, random(outputs, rank, device=device, dtype=dtype, scale=0.5), 2 * rank**-0.5)

    terms = (
        term(outputs, rank) if rank else None for outputs, rank in zip(shape.outputs, ranks, strict=True)
    )
    return dataclasses.replace(projection, low_rank=tuple(terms))


def merged(projection):
    """In FP64."""
    weights = [values_of(weight).double() for weight in projection.weights]
    for weight, term in zip(weights, projection.low_rank, strict=True):
        weight += term.scale * term.b.double() @ term.a.double() if term else 0
    return in_fp64(dataclasses.replace(projection, weights=tuple(weights), packed=None, low_rank=()))


def as_peft(x, projection, residual):
    """Under autocast, as trainers run it."""
    x, projection, residual = mapped(lambda each: each.cpu().to(x.dtype), (x, projection, residual))
    if norm := projection.norm:
        x = F.rms_norm(x.float(), x.shape[1:], norm.weight.float() + norm.offset, norm.eps).to(x.dtype)
    parts = [
        F.linear(x, weight, bias) + (F.linear(F.linear(x, term.a), term.b) * term.scale if term else 0)
        for weight, bias, term in zip(projection.weights, projection.biases, projection.low_rank, strict=True)
    ]
    out = F.silu(parts[0]) * parts[1] if projection.gated else torch.cat(parts, 1)
    return out + residual if projection.residual else out


def check(projection, tokens, tactic):
    like = projection.weights[0]
    x, residual = (
        random(tokens, width, device=like.device, dtype=like.dtype, scale=3)
        for width in (projection.shape.inputs, projection.shape.width)
    )
    exact = with_torch(x.double(), merged(projection), residual.double())
    plain = dataclasses.replace(projection, weights=tuple(map(values_of, projection.weights)), packed=None)
    out = run(x, projection, tactic, residual=residual, chained=True)
    assert error(out, exact) <= 1.5 * error(as_peft(x, plain, residual), exact)
    assert same_bits(out, run(x, projection, tactic, residual=residual, chained=True))


@pytest.mark.parametrize("tactic", TACTICS, ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "k", "ranks", "dtype", "fused"),
    [
        (1, (200, 92, 6, 6), 576, (16, 0, 8, 16), FP32, {"norm": True}),
        (3, (52, 20, 20), 200, (3, 40, 1), BF16, {"norm": False, "bias": True}),
        (8, (124, 124), 1096, (32, 32), BF16, {"norm": True, "gated": True}),
        (13, (180,), 10240, (128,), FP32, {"residual": True}),
    ],
)
def test_is_as_exact_as_peft(device, tactic, tokens, outputs, k, ranks, dtype, fused):
    check(adapted(make(outputs, taken(k, tactic), device, **fused), ranks, dtype), tokens, tactic)


@pytest.mark.parametrize(
    ("tokens", "tactic"),
    [(17, SplitK(48, 3, 2, 2, 2)), (33, Stream(96, 3, 2, 2, 1, 3, 2)), (64, Wide(144, 4, 2))],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_many_tokens(device, tokens, tactic, gated):
    check(adapted(make((100, 100), 256, device, norm=True, gated=gated), (8, 24)), tokens, tactic)


@pytest.mark.parametrize(
    ("stored_as", "dtype", "tokens", "tactic"),
    [
        (Fp8(), BF16, 2, Skinny(16, 4, 2)),
        (Int4(64, True), FP16, 9, SplitK(32, 2, 1, 1, 2)),
        (Int4(), BF16, 8, Mixed(96, 3, 2, 1, 2, 2)),
        (Nvfp4(), BF16, 40, MixedWide(64, 4, 1, 2, 3)),
    ],
    ids=str,
)
def test_on_quantized_weights_beside_plain_ones(device, stored_as, dtype, tokens, tactic):
    weights = [quantized(stored_as, rows, 512, device, dtype) for rows in (136, 56)]
    weights.append(random(8, 512, device=device, dtype=dtype, scale=0.05))
    norm = Norm(random(512, device=device, dtype=dtype, scale=0.3), 1e-6, True)
    check(adapted(Projection(tuple(weights), (None,) * 3, norm), (16, 8, 4)), tokens, tactic)


def test_without_clusters(before_hopper, device):
    check(adapted(make((52, 20), 1288, device, norm=True), (20, 8)), 11, TACTICS[0])


@pytest.mark.parametrize("tactic", TACTICS, ids=str)
def test_an_update_that_a_merge_would_round_away_shows(device, tactic):
    """The weights' products cancel, so the output is the term alone."""
    weight, x = torch.ones(32, 64, device=device, dtype=BF16), torch.ones(2, 64, device=device, dtype=BF16)
    weight[:, ::2] = -1
    term = LowRank(torch.full((4, 64), 2**-6, device=device), torch.full((32, 4), 2**-20, device=device), 2)
    assert torch.equal((weight + term.scale * term.b @ term.a).to(BF16), weight)
    assert (run(x, Projection((weight,), (None,), low_rank=(term,)), tactic) == 2**-17).all()


@pytest.mark.parametrize("tactic", [Stock(), *TACTICS], ids=str)
def test_a_large_residual_is_rounded_once(device, tactic):
    """A trained model's residual stream is far larger than what one layer adds to it."""
    projection = adapted(make((192,), 128, device, residual=True), (16,))
    x, residual = random(8, 128, device=device), random(8, 192, device=device, scale=64)
    exact = with_torch(x.double(), merged(projection), residual.double())
    (out,) = project(x, projection, tactic, residual=residual)
    assert error(out, exact) <= 1.1 * error(exact.to(BF16), exact)


def test_a_token_of_nans_stays_by_itself(device):
    projection, x = adapted(make((40, 24), 128, device, norm=True), (8, 0)), random(5, 128, device=device)
    before, x[3] = run(x, projection, TACTICS[0]), NAN
    assert same_bits(run(x, projection, TACTICS[0])[[0, 1, 2, 4]], before[[0, 1, 2, 4]])


@pytest.mark.parametrize("seed", range(6))
def test_terms_are_added_behind_stock_gemms(device, seed):
    """Each part's outputs lie amid others, which must stay as they are."""
    draw, unit = draws.Random(seed), 4 if seed % 2 else 1
    outputs = [unit * draw.randint(1, 70) for _ in range(1 + seed % 4)]
    ranks = [unit * draw.randint(1, 32), *(unit * draw.randint(0, 9) for _ in outputs[1:])]
    k, tokens = 8 * draw.randint(1, 90), draw.randint(1, 64) + 70 * (seed % 3)
    projection = adapted(make(outputs, k, device), ranks, draw.choice([BF16, FP32]))
    x, around = (
        random(tokens, k, device=device),
        torch.full((tokens + 2, sum(outputs) + 8), 7.0).to(device, BF16),
    )
    inside = around[1:-1, 4:-4]
    inside.copy_(x @ torch.cat(projection.weights).T)
    lora.add_terms(x, projection, inside.split(outputs, 1))
    exact = with_torch(x.double(), merged(projection), None)
    assert error(inside, exact) <= 1.5 * error(as_peft(x, projection, None), exact)
    inside.fill_(7)
    assert (around == 7).all()


def test_on_packed_weights(device):
    check(packed(adapted(make((40, 24), 320, device, norm=True), (8, 16)), 20), 4, Packed(20, 4, 3))
