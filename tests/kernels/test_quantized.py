"""The kernels on quantized weights, against torch on the dequantized ones."""

import dataclasses
import random as draws

import pytest
import torch

from specialized_decode import jit
from specialized_decode.errors import unsupported_reason
from specialized_decode.formats import Fp8, Int4, Nvfp4
from specialized_decode.kernels.expanding import expand
from specialized_decode.kernels.experts_decode import experts_decode
from specialized_decode.kernels.experts_grouped import multiply
from specialized_decode.kernels.projection import project
from specialized_decode.matrices import values_of
from specialized_decode.operands import CANDIDATES, Norm, Projection, SharedExpert
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import Mixed, MixedWide, Skinny, SplitK

from ..matrices import FORMATS, quantized
from ..tensors import NAN, error, in_fp64, on_cpu, random, same_bits
from . import test_experts
from .test_projection import run, skip_without_hardware, with_torch

BF16, FP16 = torch.bfloat16, torch.float16
each_format = pytest.mark.parametrize("stored_as", FORMATS, ids=repr)
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


def dense(projection, dtype):
    return dataclasses.replace(projection, weights=tuple(values_of(w).to(dtype) for w in projection.weights))


def assert_as_exact_as_torch(out, x, projection, residual=None):
    exact = with_torch(*in_fp64((x, dense(projection, torch.float64), residual)))
    rounded = with_torch(x, dense(projection, x.dtype), residual)
    assert error(out, exact) <= 1.5 * error(rounded, exact)


@each_dtype
@each_format
def test_every_code_expands_exactly(device, stored_as, dtype):
    """The sizes fill no tile, and leave a short last group and an odd number of scales in a row."""
    for rows, inputs in {(141, 512), (141, 320), (141, 256 + stored_as.input_unit), (5, 256)}:
        matrix = quantized(stored_as, rows, inputs, device, dtype)
        found, expected = expand(matrix, dtype), matrix.dequantize().to(dtype)
        if getattr(stored_as, "divides", False):  # a reciprocal may round the other way
            assert (found != expected).float().mean() < 1e-3 and error(found, expected) < 1e-4
        else:
            assert torch.equal(found, expected)


@each_dtype
@pytest.mark.parametrize("stored_as", [Fp8(), Int4(64, True), Nvfp4()], ids=repr)
def test_a_token_with_a_single_one_picks_a_column(device, stored_as, dtype):
    matrix = quantized(stored_as, 43, 192, device, dtype)
    picked = [
        run(x, Projection((matrix,), (None,)), SplitK(32, 2, 1, 1, 2))
        for x in torch.eye(192, device=device, dtype=dtype).split(64)
    ]
    assert torch.equal(torch.cat(picked).T, matrix.dequantize().to(dtype))


@pytest.mark.parametrize("tactic", [Skinny(24, 3, 2), SplitK(64, 2, 2, 2, 2)], ids=str)
@each_format
def test_one_launch_takes_quantized_weights_beside_plain_ones(device, stored_as, tactic):
    plain = (random(n, 576, device=device, scale=0.04) for n in (6, 27))
    weights = (*(quantized(stored_as, n, 576, device) for n in (136, 92)), *plain)
    projection = Projection(weights, (None,) * 4, Norm(random(576, device=device, scale=0.3), 1e-6, True))
    x = random(3, 576, device=device, scale=3)
    assert_as_exact_as_torch(run(x, projection, tactic, chained=True), x, projection)


@pytest.mark.parametrize(
    ("tactic", "tokens", "kind"),
    [
        (Mixed(80, 2, 4, 2, 2), 1, "residual"),
        (Mixed(96, 3, 2, 1, 2, 2), 3, "beside plain"),
        (Mixed(16, 1, 1, 1, 12, 2), 1, "gated"),
        (Mixed(48, 3, 1, 3, 2), 21, "gated"),
        (MixedWide(64, 4, 1, 2, 3), 40, "beside plain"),
        (MixedWide(64, 4, 2, 1, 2), 9, "gated"),
    ],
    ids=str,
)
@each_format
def test_staged_tokens_meet_their_columns(device, stored_as, tactic, tokens, kind):
    """The ring goes round, the last stage is short, and a tile runs on from one weight into the next."""
    dtype, inputs = [BF16, FP16][FORMATS.index(stored_as) % 2], 1280 if tactic.slices > 1 else 1152
    outputs = {"residual": [90], "gated": [70, 70], "beside plain": [136, 92]}[kind]
    weights = [quantized(stored_as, n, inputs, device, dtype) for n in outputs]
    if kind == "beside plain":
        weights += (random(n, inputs, device=device, dtype=dtype, scale=0.03) for n in (6, 27))
    norm = Norm(random(inputs, device=device, dtype=dtype, scale=0.3), 1e-6, True)
    projection = Projection(
        tuple(weights),
        (None,) * len(weights),
        None if kind == "residual" else norm,
        gated=kind == "gated",
        residual=kind == "residual",
    )
    x, residual = (random(tokens, n, device=device, dtype=dtype) for n in (inputs, projection.shape.width))
    out = run(x, projection, tactic, residual=residual, chained=True)
    assert_as_exact_as_torch(out, x, projection, residual)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_quantized_head_finds_its_greedy_token_over_several_turns(device, tokens):
    norm = Norm(random(256, device=device, scale=0.3), 1e-6, True)
    head, x = (
        Projection((quantized(Int4(), 1003, 256, device),), (None,), norm),
        random(tokens, 256, device=device),
    )
    logits, found = (
        x.new_empty(tokens, 1003),
        torch.zeros(tokens, CANDIDATES, dtype=torch.int64, device=device),
    )
    skip_without_hardware(tactic := Mixed(48, 2, 2, 1, 3, 4), device)
    project(x, head, logits, tactic=tactic, candidates=found)
    assert_as_exact_as_torch(logits, x, head)
    assert (~found.amax(1).int()).tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("seed", range(24))
def test_any_candidate_is_as_exact_as_torch(device, seed):
    draw = draws.Random(seed)
    stored_as, dtype, kind = FORMATS[seed % len(FORMATS)], draw.choice([BF16, FP16]), seed % 3
    inputs, tokens = stored_as.input_unit * draw.randint(1, 20), draw.choice([1, 2, 8, 13, 16, 33, 64])
    outputs = [[draw.randint(1, 150)] * 2, [draw.randint(1, 300)], [8 * draw.randint(1, 20), 20]][kind]
    projection = Projection(
        tuple(quantized(stored_as, n, inputs, device, dtype) for n in outputs),
        tuple(random(n, device=device, dtype=dtype) if seed % 2 else None for n in outputs),
        None if kind == 1 else Norm(random(inputs, device=device, dtype=dtype, scale=0.3) + 1, 1e-6),
        gated=kind == 0,
        residual=kind == 1,
    )
    x, residual = (random(tokens, n, device=device, dtype=dtype) for n in (inputs, projection.shape.width))
    tactic = draw.choice(candidates(projection.shape, tokens, jit.gpu_of(device))[1:])
    assert_as_exact_as_torch(run(x, projection, tactic, residual=residual), x, projection, residual)


@pytest.mark.parametrize("seed", range(16))
def test_any_mixed_tactic_that_passes_its_check_is_as_exact_as_torch(device, seed):
    """Plans come from files too. All widths allow outputs four at a time, though a plain tile may not."""
    draw, gpu = draws.Random(seed), jit.gpu_of(device)
    stored_as, dtype, gated = draw.choice(FORMATS), draw.choice([BF16, FP16]), seed % 4 == 0
    inputs, tokens = 128 * draw.randint(1, 12), draw.choice([1, 2, 3, 4, 7, 8, 13, 16, 33, 64])
    weights = [quantized(stored_as, n, inputs, device, dtype) for n in ((84, 84) if gated else (168, 44))]
    weights += [random(n, inputs, device=device, dtype=dtype, scale=0.03) for n in (48, 4) if seed % 2]
    norm = Norm(random(inputs, device=device, dtype=dtype, scale=0.3), 1e-6, True)
    projection = Projection(tuple(weights), (None,) * len(weights), norm if seed % 3 else None, gated=gated)
    skip_without_hardware(Mixed(16, 1, 1, 1, 1), device)  # or no draw would pass
    tactic = None
    while not tactic or unsupported_reason(tactic.check, projection.shape, tokens, gpu):
        warps, cuts = draw.randint(1, 8), (draw.choice(each) for each in ((1, 2, 4, 8), (1, 1, 2, 3)))
        rows, stages, turns = 8 * warps * draw.randint(1, 5), draw.randint(1, 5), draw.randint(1, 3)
        tactic = draw.choice([Mixed, MixedWide])(rows, warps, *cuts, stages, turns)
    x = random(tokens, inputs, device=device, dtype=dtype)
    assert_as_exact_as_torch(run(x, projection, tactic, chained=True), x, projection)


@pytest.mark.parametrize("tactic", [Skinny(16, 4, 2), SplitK(32, 2, 2, 1, 2), Mixed(32, 2, 1, 1, 2)], ids=str)
def test_a_nan_stays_in_its_token_and_replays_give_the_same_bits(device, tactic):
    projection = Projection((quantized(Int4(32, True), 48, 384, device),), (None,))
    clean = run(x := random(3, 384, device=device), projection, tactic)
    assert all(same_bits(run(x, projection, tactic), clean) for _ in range(200 if x.is_cuda else 1))
    x[1, 5] = NAN
    out = run(x, projection, tactic)
    assert out[1].isnan().all() and same_bits(out[::2], clean[::2])


@pytest.mark.parametrize(
    ("routed", "shared", "dtype", "tokens"),
    [
        (Fp8(1), Fp8(), BF16, 1),
        (Int4(64, True, "float16"), None, FP16, 11),
        (Nvfp4(64), Fp8(1, False), BF16, 3),
        (None, Int4(), BF16, 2),
    ],
    ids=repr,
)
def test_experts_are_as_exact_as_transformers(device, routed, shared, dtype, tokens):
    def as_stored(stored_as, matrix):
        rows, inputs = matrix.flatten(0, -2).shape
        return quantized(stored_as, rows, inputs, device, dtype) if stored_as else matrix

    def with_matrices(change):
        *matrices, router = plain.shared
        own = SharedExpert(
            *(change(shared, *each) for each in zip(matrices, ours.shared, strict=False)), router
        )
        gate_up, down = change(routed, plain.gate_up, ours.gate_up), change(routed, plain.down, ours.down)
        return dataclasses.replace(plain, gate_up=gate_up, down=down, shared=own)

    ours = plain = test_experts.make((192, 5, 2, 64, 128, True), device, dtype)
    ours = with_matrices(lambda stored_as, matrix, _: as_stored(stored_as, matrix))
    rounded = with_matrices(lambda _, like, matrix: values_of(matrix).to(dtype).view_as(like))
    exact = with_matrices(lambda _, like, matrix: values_of(matrix).view_as(like))
    hidden = test_experts.clear_rows(tokens, plain)
    expected = test_experts.with_transformers(*in_fp64(on_cpu((hidden, exact))))
    bound = 1.5 * error(test_experts.with_transformers(*on_cpu((hidden, rounded))), expected)
    out = experts_decode(hidden, ours, slots := test_experts.live(hidden))
    assert error(out.cpu(), expected) <= bound
    slots[:-1] = -1  # a row's bits depend on no other row's experts
    assert same_bits(experts_decode(hidden, ours, slots)[-1], out[-1])


@pytest.mark.parametrize(
    ("stored_as", "gated", "tokens"),
    [(Fp8(72, False), True, 9), (Int4(32, True), False, 70), (Nvfp4(), True, 130)],
)
def test_the_prefill_of_experts_multiplies_each_pair(device, stored_as, gated, tokens):
    matrix, x = quantized(stored_as, 5 * 144, 192, device), random(tokens, 192, device=device)
    chosen = torch.tensor([0, 1, 1, 1, 4], device=device)[torch.randint(5, (2 * tokens,))]
    experts, order = chosen.sort()
    bounds = torch.searchsorted(experts, torch.arange(6, device=device), out_int32=True)
    own = matrix.dequantize().view(5, 144, 192)[chosen].double().cpu()
    expected = (own @ x.double().cpu().repeat_interleave(2, 0)[..., None])[..., 0]
    if gated:
        expected = torch.nn.functional.silu(expected[:, :72]) * expected[:, 72:]
    assert error(multiply(x, matrix, order, bounds, gated=gated), expected) < 2**-8
