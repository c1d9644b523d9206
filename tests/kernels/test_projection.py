import dataclasses

import pytest
import torch
import torch.nn.functional as F

from specialized_decode.kernels.projection import project
from specialized_decode.kernels.tokens import advance_greedy
from specialized_decode.operands import CANDIDATES, Norm, Projection
from specialized_decode.tactics import Mixed, Skinny, SplitK, Stream, Wide

from ..tensors import NAN, error, in_fp64, mapped, on_cpu, random, same_bits

TACTICS = [Skinny(20, 4, 3), Skinny(8, 8, 1), SplitK(32, 2, 2, 1, 2), SplitK(64, 2, 1, 4, 3)]
TACTICS += [
    Stream(20, 1, 3, 1, 2, 4, 2),
    Stream(64, 2, 2, 2, 1, 4, 4),
    Stream(56, 1, 7, 1, 3, 7, 1),
    Wide(48, 2, 3),
]
TACTICS += [Stream(20, 1, 3, 1, 1, 4, 4)]  # a group can run a whole ring ahead of the one that had its stage
each_kernel = pytest.mark.parametrize("tactic", [TACTICS[i] for i in (0, 3, 4, 7)], ids=str)


def taken(k, tactic):
    """`k`, or the next that the tactic takes."""
    return -(-k // 64) * 64 if isinstance(tactic, Stream | Wide) else k


def make(outputs, k, device, *, bias=False, norm=None, **fused):
    weights = tuple(random(n, k, device=device, scale=k**-0.5) for n in outputs)
    biases = tuple(random(n, device=device) if bias and i != 2 else None for i, n in enumerate(outputs))
    norm = None if norm is None else Norm(random(k, device=device, scale=0.3) + (not norm), 1e-6, offset=norm)
    return Projection(weights, biases, norm, **fused)


def with_torch(x, projection, residual):
    """The same equations in torch's own operations, in the dtype given.

    They run on the CPU, since racecheck aborts in some of cuBLAS's kernels.
    """
    x, projection, residual = on_cpu((x, projection, residual))
    if norm := projection.norm:
        wide = torch.promote_types(x.dtype, torch.float32)
        x = F.rms_norm(x.to(wide), x.shape[1:], norm.weight.to(wide) + norm.offset, norm.eps).to(x.dtype)
    parts = [F.linear(x, *pair) for pair in zip(projection.weights, projection.biases, strict=True)]
    out = F.silu(parts[0]) * parts[1] if projection.gated else torch.cat(parts, 1)
    return out + residual if projection.residual else out


def skip_without_hardware(tactic, device):
    """Skips by what torch reports, so that a tactic that the product wrongly declines still runs."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    if isinstance(tactic, Stream | Wide | Mixed) and capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if getattr(tactic, "splits", 1) > 1 and capability < (9, 0):
        pytest.skip("needs clusters")


def run(x, projection, tactic, out=None, **options):
    skip_without_hardware(tactic, x.device)
    out = x.new_full((len(x), projection.shape.width), NAN) if out is None else out
    project(x, projection, out, tactic=tactic, **options)
    return out


@pytest.mark.parametrize("tactic", TACTICS, ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "k", "fused"),
    [
        (1, (200, 92, 6, 6), 576, {"norm": True}),
        (3, (52, 20, 20), 200, {"norm": False, "bias": True}),
        (8, (124, 124), 1096, {"norm": True, "gated": True, "bias": True}),
        (13, (180,), 1024, {"residual": True}),
    ],
)
def test_is_as_exact_as_torch(device, tactic, tokens, outputs, k, fused):
    projection = make(outputs, k := taken(k, tactic), device, **fused)
    x, residual = (
        random(tokens, k, device=device, scale=3),
        random(tokens, projection.shape.width, device=device),
    )
    exact = with_torch(*in_fp64((x, projection, residual)))
    out = run(x, projection, tactic, residual=residual, chained=True)
    assert error(out, exact) <= 1.5 * error(with_torch(x, projection, residual), exact)


@pytest.mark.parametrize(
    ("tokens", "tactic"),
    [
        (17, SplitK(48, 3, 2, 2, 2)),
        (64, SplitK(80, 5, 1, 3, 4)),
        (33, Stream(96, 3, 2, 2, 1, 3, 2)),
        (23, Wide(80, 1, 3)),
        (64, Wide(144, 4, 2)),
    ],
    ids=str,
)
def test_many_tokens(device, tokens, tactic):
    k = taken(712, tactic)
    projection, x = make((100, 100), k, device, norm=True, gated=True), random(tokens, k, device=device)
    exact = with_torch(*in_fp64((x, projection, None)))
    assert error(run(x, projection, tactic), exact) <= 1.5 * error(with_torch(x, projection, None), exact)


@each_kernel
@pytest.mark.parametrize("k", [8, 200])
@pytest.mark.parametrize("n", [1, 48, 50257])
def test_tails_and_bias(device, tactic, n, k):
    if n > 1000 and device.type == "cpu":
        n = 257
    projection = make((n,), k := taken(k, tactic), device, bias=True)
    x = torch.zeros(3, k, device=device, dtype=torch.bfloat16)
    x[1, -1] = 1
    around = x.new_full((5, n + 8), 7)
    out = run(x, projection, tactic, around[1:4, 4:-4])
    (weight,), (bias,) = projection.weights, projection.biases
    assert same_bits(out, torch.stack([bias, weight[:, -1] + bias, bias]))
    out.fill_(7)
    assert (around == 7).all()


@each_kernel
def test_reads_only_its_columns_of_a_wider_tensor(device, tactic):
    projection, wide = (
        make((48,), 128, device),
        torch.full((3, 6288), NAN, device=device, dtype=torch.bfloat16),
    )
    wide[:, -128:] = x = random(3, 128, device=device)
    assert same_bits(run(wide[:, -128:], projection, tactic), run(x, projection, tactic))


@each_kernel
def test_slices_are_added_in_fp32_in_a_fixed_order(device, tactic):
    weight = torch.zeros(48, 8, 64, device=device, dtype=torch.bfloat16)
    weight[:, :, 0] = torch.tensor([256, 1, 1, 1, 1, 1, 1, -256])
    assert (run(weight.new_ones(3, 512), Projection((weight.flatten(1),), (None,)), tactic) == 6).all()

    projection, x = make((48,), 2048, device), random(3, 2048, device=device)
    first = run(x, projection, tactic)
    assert all(same_bits(run(x, projection, tactic), first) for _ in range(200 if x.is_cuda else 1))


@each_kernel
def test_a_nan_stays_in_its_token(device, tactic):
    projection, x = make((52, 20, 20), 192, device, norm=False, bias=True), random(3, 192, device=device)
    clean = run(x, projection, tactic)
    x[1, 5] = NAN
    out = run(x, projection, tactic)
    assert out[1].isnan().all() and same_bits(out[::2], clean[::2])


@each_kernel
@pytest.mark.parametrize("offset", [False, True])
def test_fp16_is_as_exact_as_torch_where_a_token_times_the_norms_weight_would_overflow(
    device, tactic, offset
):
    projection = mapped(torch.Tensor.half, make((100, 100), 576, device, norm=offset, gated=True, bias=True))
    x = random(3, 576, device=device, dtype=torch.float16)
    x[0, 7], x[1], projection.norm.weight[7] = 6e4, x[1] / 50, 5
    out, stock = run(x, projection, tactic), with_torch(x, projection, None)
    exact = with_torch(*in_fp64((x, projection, None)))
    assert all(error(out[row], exact[row]) <= 1.5 * error(stock[row], exact[row]) for row in range(3))


@each_kernel
def test_a_small_norm_offset_survives(device, tactic):
    projection, x = make((200, 92, 6, 6), 576, device, norm=True), random(1, 576, device=device)
    with_offset, without = (
        run(
            x, dataclasses.replace(projection, norm=Norm(x.new_full((576,), offset), 1e-6, True)), tactic
        ).double()
        for offset in (0.003, 0)
    )
    assert 1.0015 < (with_offset * without).sum() / without.square().sum() < 1.0045


@each_kernel
@pytest.mark.parametrize(("tokens", "vocabulary"), [(1, 1001), (5, 1200)])
def test_a_head_nominates_torchs_argmax(device, tactic, tokens, vocabulary):
    projection, x = make((vocabulary,), 128, device, norm=False), random(tokens, 128, device=device)
    projection.weights[0][[-1, 700, 333]] = x[0] * 4
    x[3:4] = NAN
    candidates = torch.zeros(tokens, CANDIDATES, dtype=torch.int64, device=device)
    expected = run(x, projection, tactic, candidates=candidates).argmax(1).tolist()
    chosen, positions = torch.zeros(2, tokens, dtype=torch.int32, device=device)
    advance_greedy(
        candidates, chosen, positions, torch.zeros(1, tokens, dtype=torch.int32, pin_memory=x.is_cuda)
    )
    assert chosen.tolist() == expected and expected[0] == 333


@pytest.mark.gpu
@each_kernel
def test_a_weight_beyond_two_to_the_31_elements(tactic):
    weight = torch.zeros(248320, 8704, device="cuda", dtype=torch.bfloat16)
    weight[-320:] = random(320, 8704, device="cuda")
    x = random(3, 8704, device="cuda")
    out = run(x, Projection((weight,), (None,)), tactic)
    assert same_bits(out[:, -320:], run(x, Projection((weight[-320:].clone(),), (None,)), tactic))
    assert not out[:, :-320].any()
