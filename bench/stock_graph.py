"""The peer: a decode step as a serving engine runs it at its best, with no scheduler around it.

Merged projections on cuBLAS, glue fused by Inductor, vLLM's Triton GDN kernels, flash attention on a dense
cache of the exact length, and argmax. It computes the real model, so its logits can be checked against ours.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn.attention import SDPBackend, sdpa_kernel

from specialized_decode.models.model import Model
from specialized_decode.models.parts import Dense, Experts, FusedLinear, ModuleFallback
from specialized_decode.operands import PAGE, AttentionWeights, GdnState, GdnWeights, Norm, Pages
from specialized_decode.ops.experts import read_bytes

from . import stock_experts
from .peers import gdn_kernels


def _back_to_back_ms(launch: Callable[[], object], **_: object) -> float:
    """Inductor's own tuner sees little but the host's jitter in kernels this short, and may pick one that is
    3 us slower.
    """
    times = []
    for _attempt in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        torch.cuda._sleep(10_000_000)  # the host gets ahead
        start.record()
        for _call in range(32):
            launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 32)
    return min(times)


vars(benchmarker)["benchmark_gpu"] = _back_to_back_ms
torch._dynamo.config.recompile_limit = 1024  # one for each shape
_inductor = torch.compile(fullgraph=True, dynamic=False)

Mixer = Callable[[Tensor], Tensor]


def _normed(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * scale


def _scale(norm: Norm) -> Tensor:
    return norm.weight.float() + norm.offset


@_inductor
def _residual_and_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, offset: bool, eps: float
) -> tuple[Tensor, Tensor]:
    hidden = hidden if update is None else hidden + update
    return hidden, _normed(hidden, weight.float() + int(offset), eps).to(hidden.dtype)


@_inductor
def _swiglu(merged: Tensor) -> Tensor:
    half = merged.shape[1] // 2
    return F.silu(merged[:, :half]) * merged[:, half:]


@_inductor
def _norm_then_gate(core: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_normed(core, weight, eps) * F.silu(z.view(core.shape).float())).to(z.dtype).flatten(1)


@_inductor
def _finish_heads(
    merged: Tensor,
    heads: int,
    pitch: int,
    scales: Tensor,
    is_normed: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> Tensor:
    """q, k and v in one kernel: v's rows of the tables are the identity."""
    x = merged.unflatten(1, (-1, scales.shape[1]))
    x = torch.cat([x[:, : pitch * heads : pitch], x[:, pitch * heads :]], 1).float()
    if is_normed is not None:
        x = torch.where(is_normed, _normed(x, scales, eps), x)
    half = cos.shape[1]
    low, high = x[..., :half], x[..., half : 2 * half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], -1).to(
        merged.dtype
    )


@_inductor
def _gate_output(out: Tensor, merged: Tensor) -> Tensor:
    _, heads, dim = out.shape
    return (out * merged.unflatten(1, (-1, dim))[:, 1 : 2 * heads : 2].sigmoid()).flatten(1)


def gdn_mixer(
    weights: GdnWeights, state: GdnState, slots: list[int], patch_point: Callable[..., bool] | None = None
) -> Mixer:
    """Starts from a copy of `state`. vLLM's slot 0 means padding.

    A `patch_point` may take the conv and the recurrence.
    """
    update_conv, recur = gdn_kernels()
    assert state.conv is not None and weights.conv_weight is not None and weights.norm is not None
    recurrent, norm = state.recurrent[[0, *slots]], weights.norm
    conv = state.conv.mT[[0, *slots], 1:].contiguous().mT  # vLLM keeps one input less
    (_, heads, dim, _), batch = recurrent.shape, len(slots)
    indices = torch.arange(1, batch + 1, device=conv.device, dtype=torch.int32)

    def mix(merged: Tensor) -> Tensor:
        qkv, a, b, z = merged.split([conv.shape[1], heads, heads, heads * dim], dim=1)
        core = merged.new_empty(batch, 1, heads, dim)
        if patch_point is None or not patch_point(
            qkv, a, b, weights, GdnState(recurrent, conv), indices, core[:, 0]
        ):
            qkv = update_conv(
                qkv, conv, weights.conv_weight, weights.conv_bias, "silu", conv_state_indices=indices
            )
            recur(
                qkv,
                a,
                b,
                weights.a_log,
                weights.dt_bias,
                weights.scale,
                recurrent,
                core,
                indices,
                use_qk_l2norm_in_kernel=True,
            )
        return _norm_then_gate(core.squeeze(1), z, norm.weight, norm.eps)

    return mix


def attention_mixer(
    weights: AttentionWeights, pages: Pages, slots: list[int], heads: int, context: int
) -> Mixer:
    """Always the token at `context - 1`, after a copy of what the pages hold."""
    _, kv_heads, _, dim = pages.keys.shape
    table, device = pages.table[slots, : -(-context // PAGE)].long(), pages.keys.device
    cache = torch.stack(
        [pool[table].transpose(1, 2).flatten(2, 3)[:, :, :context] for pool in pages[:2]], dim=1
    )
    turned = (torch.arange(heads + 2 * kv_heads, device=device) < heads + kv_heads)[:, None]
    angles = (context - 1) * weights.frequencies
    cos, sin = (
        torch.where(turned, angles.cos() * weights.rotary_scale, 1),
        turned * angles.sin() * weights.rotary_scale,
    )
    scales, eps = torch.ones(len(turned), dim, device=device), 0.0
    if weights.q_norm and weights.k_norm:
        scales[:heads], scales[heads:], eps = (
            _scale(weights.q_norm),
            _scale(weights.k_norm),
            weights.q_norm.eps,
        )

    def mix(merged: Tensor) -> Tensor:
        finished = _finish_heads(
            merged, heads, 1 + weights.gated, scales, turned if weights.q_norm else None, cos, sin, eps
        )
        cache[:, :, :, -1] = finished[:, heads:].unflatten(1, (2, kv_heads))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(
                finished[:, :heads, None], cache[:, 0], cache[:, 1], scale=weights.scale, enable_gqa=True
            )
        return _gate_output(out.squeeze(2), merged) if weights.gated else out.flatten(1)

    return mix


class StockModel:
    """Holds the merged copies of the weights.

    `paths` names the ways to run the experts; a dense model has one, "".
    """

    gdn_patch: Callable[..., bool] | None = None

    def __init__(self, host: nn.Module, model: Model) -> None:
        self._model = model
        self.merged = {
            site.modules: torch.cat(weights) if len(weights := site.projection.tensors) > 1 else weights[0]
            for site in model.linears()
        }
        parts = (layer.feed_forward for layer in model.layers)
        self._experts = {
            part.module: stock_experts.paths(host.get_submodule(part.module))
            for part in parts
            if isinstance(part, Experts)
        }
        self.paths = list(next(iter(self._experts.values()), [""]))

    def linear(self, site: FusedLinear | ModuleFallback, x: Tensor) -> Tensor:
        return F.linear(x, self.merged[tuple(site.modules)])

    def step(
        self, states: list[Pages | GdnState], slots: list[int], context: int, tokens: Tensor, path: str
    ) -> Callable[..., Tensor]:
        """A function that runs one step, feeds its choice back into `tokens` and gives the logits.

        Given a list, it adds to it the bytes that each layer's experts need for these tokens.
        """
        model, mixers, linear = self._model, [], self.linear
        for layer, state, spec in zip(model.layers, states, model.spec.mixers, strict=True):
            if isinstance(layer.mixer, GdnWeights) and isinstance(state, GdnState):
                mixers.append(gdn_mixer(layer.mixer, state, slots, self.gdn_patch))
            else:
                mixers.append(attention_mixer(layer.mixer, state, slots, spec.heads, context))  # type: ignore[arg-type, union-attr]

        def normed(norm: Norm | None, hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
            assert norm is not None
            return _residual_and_norm(hidden, update, norm.weight, norm.offset, norm.eps)

        def normed_linear(
            site: FusedLinear | ModuleFallback, hidden: Tensor, update: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            assert isinstance(site, FusedLinear)
            hidden, x = normed(site.projection.norm, hidden, update)
            return hidden, linear(site, x)

        def run(sizes: list[int] | None = None) -> Tensor:
            hidden, update = F.embedding(tokens, model.embedding), None
            for layer, mix in zip(model.layers, mixers, strict=True):
                hidden, merged = normed_linear(layer.mixer_in, hidden, update)
                update, part = linear(layer.mixer_out, mix(merged)), layer.feed_forward
                if isinstance(part, Experts):
                    hidden, x = normed(part.weights.norm, hidden, update)
                    update = self._experts[part.module][path](x)
                    if sizes is not None:
                        chosen = F.linear(x, part.weights.router).topk(part.weights.top_k).indices
                        sizes.append(read_bytes(part.weights, len(chosen.unique())))
                else:
                    assert isinstance(part, Dense)
                    hidden, merged = normed_linear(part.gate_up, hidden, update)
                    update = linear(part.down, _swiglu(merged))
            _, logits = normed_linear(model.head, hidden, update)
            torch.argmax(logits, dim=1, out=tokens)
            return logits

        return run
