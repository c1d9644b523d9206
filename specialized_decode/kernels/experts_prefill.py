"""A layer of experts for any number of tokens, with no read-back: pairs of a token and an expert are sorted
by expert, and a Triton GEMM takes them in tiles that each lie within one expert.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..matrices import Matrix
from ..operands import ExpertWeights
from . import experts_grouped, glue
from ._triton import tl, triton
from .ahead import launch
from .expanding import expand

_BLOCK_M, _BLOCK_K = 64, 64


@triton.jit
def _grouped(
    x: tl.tensor, matrices: tl.tensor, out: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Expert e has the pairs `order[bounds[e] : bounds[e + 1]]`.

    A pair reads row pair // PAIRS_A_ROW, and writes row pair.
    """
    tile, columns = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N
    experts = tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(
        tl.load(bounds + experts + 1, experts < EXPERTS, 0) - tl.load(bounds + experts, experts < EXPERTS, 0),
        BLOCK_M,
    )
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (
        tl.load(bounds + expert)
        + (tile - tl.sum(tl.where(passed, tiles, 0))) * BLOCK_M
        + tl.arange(0, BLOCK_M)
    )
    taken, columns, within = (
        places < tl.load(bounds + expert + 1),
        columns + tl.arange(0, BLOCK_N),
        tl.arange(0, BLOCK_K),
    )
    pairs = tl.load(order + places, taken, 0)
    x += (pairs // PAIRS_A_ROW * K)[:, None] + within[None, :]
    matrices += expert.to(tl.int64) * ((1 + GATED) * N * K)
    inside = (columns % N * K)[None, :] + within[:, None]
    first, second = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        valid = (start + within < K) | (K % BLOCK_K == 0)
        rows = tl.load(x + start, taken[:, None] & valid[None, :], 0.0)
        first = tl.dot(rows, tl.load(matrices + start + inside, valid[:, None], 0.0), first)
        if GATED:
            second = tl.dot(rows, tl.load(matrices + N * K + start + inside, valid[:, None], 0.0), second)
    if GATED:
        first *= tl.sigmoid(first) * second
    tl.store(out + (pairs * N)[:, None] + columns[None, :], first, taken[:, None] & (columns < N)[None, :])


@triton.jit
def _combine(
    hidden: tl.tensor, outputs: tl.tensor, shares: tl.tensor, shared: tl.tensor, gates: tl.tensor,
    WIDTH: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.load(hidden + token * WIDTH + columns, inside).to(tl.float32)
    if shared is not None:
        total += tl.sigmoid(tl.load(gates + token)) * tl.load(shared + token * WIDTH + columns, inside).to(
            tl.float32
        )
    for pick in tl.static_range(TOP):
        total += tl.load(shares + token * TOP + pick) * tl.load(
            outputs + (token * TOP + pick) * WIDTH + columns, inside
        )
    tl.store(hidden + token * WIDTH + columns, total, inside)


def _multiply(x: Tensor, matrices: Matrix, order: Tensor, bounds: Tensor, *, gated: bool) -> Tensor:
    if not isinstance(matrices, Tensor):
        return experts_grouped.multiply(x, matrices, order, bounds, gated=gated)
    count, n, k = len(matrices), matrices.shape[1] // (1 + gated), matrices.shape[2]
    out, block_n = x.new_empty(len(order), n), 64 if gated else 128
    tiles = min(len(order), (len(order) + (_BLOCK_M - 1) * count) // _BLOCK_M)
    launch(
        _grouped, (tiles * triton.cdiv(n, block_n),), x, matrices, out, order, bounds,
        n, k, count, len(order) // len(x), gated, triton.next_power_of_2(count), _BLOCK_M, block_n,
        _BLOCK_K, num_stages=3,
    )  # fmt: skip
    return out


def _unrounded(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T if x.dtype == torch.float32 else torch.mm(x, weight.T, out_dtype=torch.float32)


def experts_prefill(hidden: Tensor, weights: ExpertWeights) -> Tensor:
    """Adds to `hidden`, in place, the experts' output for its normed rows."""
    spec, x, (tokens, width) = weights.spec, glue.rms_norm(hidden, weights.norm), hidden.shape
    logits = _unrounded(x, weights.router)
    top, chosen = logits.topk(spec.top_k)
    shares = top.softmax(1) if weights.normalizes else logits.softmax(1).gather(1, chosen)
    experts, order = chosen.flatten().short().sort()
    bounds = torch.searchsorted(
        experts, torch.arange(spec.count + 1, device=x.device, dtype=experts.dtype), out_int32=True
    )
    activated = _multiply(x, weights.gate_up, order, bounds, gated=True)
    outputs = _multiply(activated, weights.down, order, bounds, gated=False)
    own = gates = None
    if shared := weights.shared:
        gate, up, down = (each if isinstance(each, Tensor) else expand(each, x.dtype) for each in shared[:3])
        own = F.linear(glue.silu_multiply(F.linear(x, gate), F.linear(x, up)), down)
        gates = _unrounded(x, shared.router)
    launch(
        _combine,
        (tokens, triton.cdiv(width, 1024)),
        hidden,
        outputs,
        shares,
        own,
        gates,
        width,
        spec.top_k,
        1024,
    )
    return hidden
