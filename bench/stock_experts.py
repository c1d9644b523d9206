"""The peer for a mixture-of-experts block, as a serving engine runs it in a CUDA graph.

vLLM's own, unchanged: `fused_moe_kernel`, its launcher, and its tuned and default tiles. The order of work is
vLLM's too, with the router and the shared expert on cuBLAS, and the shared expert on a side stream. One
Triton launch stands in for each of its compiled ops: `topk_softmax`, `moe_align_block_size`, `silu_and_mul`
and `moe_sum`. The last also gates and adds the shared expert, which takes vLLM further launches.

This is vLLM's Triton backend. On Hopper its default is FlashInfer's CuTe-DSL experts, which are not run here.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from .peers import TILES, fetched, fused_moe

Tiles = dict[int, dict[str, int]]  # by the token count that each was tuned for
Routed = Callable[[Tensor], Tensor]  # gives [tokens, terms, hidden], weighted and still to be summed


@triton.jit
def _topk_softmax(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr, TOP_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A key is a logit's bits in integer order, with the expert in the low bits, which are zero for 16-bit
    logits.

    So each choice is one integer reduction, and a tie goes to the lower expert.
    """
    token, experts, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, TOP_BLOCK)
    bits = (
        tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
        .to(tl.float32)
        .to(tl.int32, bitcast=True)
    )
    keys = (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) & -BLOCK) | (BLOCK - 1 - experts)
    chosen = tl.zeros([TOP_BLOCK], tl.int32)
    for rank in tl.static_range(TOP):
        best = tl.max(keys)
        chosen, keys = tl.where(ranks == rank, best, chosen), tl.where(keys == best, -0x7FFFFFFF, keys)
    sizes = tl.abs(chosen & -BLOCK).to(tl.float32, bitcast=True)
    values = tl.where(ranks < TOP, tl.where(chosen < 0, -sizes, sizes), -float("inf"))
    shares = tl.exp(values - tl.max(values))
    tl.store(ids + token * TOP + ranks, BLOCK - 1 - (chosen & (BLOCK - 1)), ranks < TOP)
    tl.store(weights + token * TOP + ranks, shares / tl.sum(shares), ranks < TOP)


@triton.jit
def _align(
    ids: tl.tensor, sorted_pairs: tl.tensor, tile_experts: tl.tensor, padded: tl.tensor, pairs: int,
    ROWS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program lists one expert's (token, expert) pairs, and pads them with `pairs` to whole tiles of
    ROWS.
    """
    expert, at, bins, rows = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS), tl.arange(0, ROWS)
    chosen = tl.load(ids + at, at < pairs, -1)
    tiles = tl.cdiv(tl.histogram(chosen, BINS, at < pairs), ROWS)
    if expert == 0:
        tl.store(padded, tl.sum(tiles) * ROWS)
    mine = (chosen == expert).to(tl.int32)
    first, count, place = tl.sum(tl.where(bins < expert, tiles, 0)), tl.sum(mine), tl.cumsum(mine, 0) - 1
    tl.store(sorted_pairs + first * ROWS + place, at, mine != 0)
    tl.store(sorted_pairs + first * ROWS + count + rows, pairs, count + rows < tl.cdiv(count, ROWS) * ROWS)
    tl.store(tile_experts + first + at, expert, at < tl.cdiv(count, ROWS))


@triton.jit
def _silu_and_mul(
    merged: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(merged + row * STRIDE + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(merged + row * STRIDE + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def _sum(
    routed: tl.tensor, shared: tl.tensor, gates: tl.tensor, out: tl.tensor,
    GATE_STRIDE: tl.constexpr, TERMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + token * GATE_STRIDE).to(tl.float32)
    own = tl.load(shared + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        total += tl.load(routed + (token * TERMS + term) * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total + tl.sigmoid(gate) * own, columns < WIDTH)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _constant(value: int, device: torch.device) -> Tensor:
    """vLLM fills this anew, with a launch in every block."""
    return torch.tensor([value], dtype=torch.int32, device=device)


@functools.cache
def _tuned(name: str) -> Tiles:
    return {
        int(tokens): tile
        for tokens, tile in json.loads(fetched(name).read_text()).items()
        if tokens.isdigit()
    }


def _route(gate: Any, x: Tensor, id_type: torch.dtype, weight_type: torch.dtype) -> tuple[Tensor, Tensor]:
    experts, top = len(gate.weight), gate.top_k
    ids, weights = x.new_empty(len(x), top, dtype=id_type), x.new_empty(len(x), top, dtype=weight_type)
    blocks = triton.next_power_of_2(experts), triton.next_power_of_2(top)
    _topk_softmax[(len(x),)](F.linear(x, gate.weight), ids, weights, experts, top, *blocks, num_warps=1)
    return ids, weights


def _assign(ids: Tensor, experts: int, rows: int) -> tuple[Tensor | None, Tensor, Tensor]:
    """By vLLM's rule and with its sizes, which set the grid: few pairs get a tile each, and more are grouped
    by expert.
    """
    pairs = ids.numel()
    if 4 * pairs <= experts:
        return None, ids.view(-1), _constant(pairs * rows, ids.device)
    most = min(pairs * rows, pairs + experts * (rows - 1))
    sorted_pairs, tile_experts, padded = (
        ids.new_empty(most),
        ids.new_empty(triton.cdiv(most, rows)),
        ids.new_empty(1),
    )
    blocks = triton.next_power_of_2(experts), triton.next_power_of_2(pairs)
    _align[(experts,)](ids, sorted_pairs, tile_experts, padded, pairs, rows, *blocks)
    return sorted_pairs, tile_experts, padded


def _swiglu(merged: Tensor, width: int) -> Tensor:
    out = merged.new_empty(len(merged), width)
    _silu_and_mul[len(merged), triton.cdiv(width, 256)](merged, out, merged.stride(0), width, 256)
    return out


def _vllm(block: Any, tuned: Tiles | None) -> Routed:
    """Without `tuned`, the tiles are vLLM's defaults."""
    vllm, gate_up, down, top = (
        fused_moe(),
        block.experts.gate_up_proj,
        block.experts.down_proj,
        block.gate.top_k,
    )
    experts, hidden, width = down.shape
    unquantized = dict.fromkeys(
        ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False
    )
    compute_type = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}[
        down.dtype
    ]
    launch = functools.partial(vllm.invoke_fused_moe_triton_kernel, compute_type=compute_type, **unquantized)

    def routed(x: Tensor) -> Tensor:
        tokens = len(x)
        if tuned:
            tile = tuned[min(tuned, key=lambda count: abs(count - tokens))]
        else:
            tile = vllm.get_default_config(tokens, experts, width, hidden, top, None)
        ids, weights = _route(block.gate, x, torch.int32, torch.float32)
        assignment = _assign(ids, experts, tile["BLOCK_SIZE_M"])
        merged, out = x.new_empty(tokens, top, 2 * width), x.new_empty(tokens, top, hidden)
        launch(x, gate_up, merged, None, None, None, *assignment, False, top, tile)
        launch(
            _swiglu(merged.flatten(0, 1), width), down, out, None, None, weights, *assignment, True, 1, tile
        )
        return out

    return routed


def _transformers(block: Any, forward: Callable[..., Tensor]) -> Routed:
    return lambda x: forward(block.experts, x, *_route(block.gate, x, torch.int64, x.dtype))[:, None]


def paths(block: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    """Ways to compute a Qwen3_5MoeSparseMoeBlock on a normed, contiguous [tokens, hidden].

    Capture one after an eager call with as many tokens. `batched_mm` gathers each pair's weights in every
    call.
    """
    shared, (experts, hidden, width) = block.shared_expert, block.experts.down_proj.shape
    shared_width = shared.down_proj.in_features
    gate_rows = F.pad(
        block.shared_expert_gate.weight, (0, 0, 0, 15)
    )  # keeps the output's rows aligned for cuBLAS
    shared_in = torch.cat([shared.gate_proj.weight, shared.up_proj.weight, gate_rows]).detach()

    @torch.no_grad()
    def run(routed: Routed, x: Tensor) -> Tensor:
        main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            merged = F.linear(x, shared_in)
            own = F.linear(_swiglu(merged, shared_width), shared.down_proj.weight)
        terms, out = routed(x), torch.empty_like(x)
        main.wait_stream(side)
        gates = merged[:, 2 * shared_width]
        _sum[len(x), triton.cdiv(hidden, 256)](
            terms, own, gates, out, merged.stride(0), terms.shape[1], hidden, 256
        )
        return out

    own_tiles = fused_moe().get_moe_configs(experts, width, None)
    other_tiles = {"default tiles": None} | {label: _tuned(name) for label, name in TILES.items()}
    ways = {
        "vllm": _vllm(block, own_tiles),
        **{
            f"vllm, {label}": _vllm(block, tiles)
            for label, tiles in other_tiles.items()
            if tiles != own_tiles
        },
        "batched_mm": _transformers(block, batched_mm_experts_forward),
        "grouped_mm": _transformers(block, grouped_mm_experts_forward),
    }
    return {name: functools.partial(run, routed) for name, routed in ways.items()}
