"""Single kernels against their peers, in graphs with a cold L2: python -m bench.kernels --output FILE."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.kernels.gdn_prefill import delta_rule
from specialized_decode.models.binding import bind
from specialized_decode.operands import GdnState, GdnWeights, Norm, PrefillMetadata, Segment
from specialized_decode.planner.candidates import candidates
from specialized_decode.planner.search import Subject, compile_candidates, timing_of, winner
from specialized_decode.planner.timing import Stopwatch
from specialized_decode.tactics import Stock
from specialized_decode.tools.benchmarking import bare_site
from specialized_decode.tools.loading import load_config, random_model

from . import harness
from .peers import chunked_gdn
from .stock_graph import gdn_mixer

KEY_HEADS, HEADS, DIM = 16, 32, 128  # Qwen3.5-4B's
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM


def _random(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*size, device="cuda", dtype=dtype)


def _gdn_weights() -> GdnWeights:
    return GdnWeights(
        _random(HEADS) - 3,
        _random(HEADS),
        DIM**-0.5,
        _random(CHANNELS, 4) / 2,
        None,
        Norm(_random(DIM), 1e-6),
    )


def _race(
    ours: Sequence[Callable[[], Tensor]], peer: Sequence[Callable[[], Tensor]], stopwatch: Stopwatch
) -> dict[str, float]:
    """Each side is a chain of calls on different states. Their first calls must agree."""
    got, expected = ours[0]().flatten().float(), peer[0]().flatten().float()
    if not (distance := float((got - expected).norm() / expected.norm())) < 0.02:
        sys.exit(f"the two kernels disagree: they are {distance:.3f} apart")
    us, peer_us = (
        stopwatch.time(lambda side=side: [call() is None for call in side], per=len(side)).us  # type: ignore[misc]
        for side in (ours, peer)
    )
    return {"peer_us": round(peer_us, 2), "us": round(us, 2), "speedup": round(peer_us / us, 3)}


def gdn_decode(stopwatch: Stopwatch) -> Iterator[dict[str, Any]]:
    """`sd.gdn_decode`, as a host calls it, against vLLM's conv and recurrence and a fused norm."""
    weights = _gdn_weights()
    assert weights.norm is not None
    shared: dict[str, Any] = {
        "a_log": weights.a_log,
        "dt_bias": weights.dt_bias,
        "conv_weight": weights.conv_weight,
        "norm_weight": weights.norm.weight,
    }
    for batch in (1, 8, 32, 64):
        merged, slots = (
            _random(batch, CHANNELS + 2 * HEADS + HEADS * DIM),
            torch.arange(batch, device="cuda", dtype=torch.int32),
        )
        qkv, a, b, z = merged.split([CHANNELS, HEADS, HEADS, HEADS * DIM], dim=1)
        ours, peer = [], []
        for _ in range(max(8, 192 // batch)):
            conv = _random(batch, 4, CHANNELS)
            state = GdnState(_random(batch, HEADS, DIM, DIM, dtype=torch.float32), conv.mT)
            peer.append(partial(gdn_mixer(weights, state, [*range(batch)]), merged))
            ours.append(
                partial(
                    sd.gdn_decode,
                    qkv,
                    a,
                    b,
                    z=z,
                    state=state.recurrent,
                    conv_state=conv[:, 1:].clone(memory_format=torch.contiguous_format).mT,
                    layout="vk",
                    slots=slots,
                    **shared,
                )
            )
        yield {"batch": batch, **_race(ours, peer, stopwatch)}


def gdn_prefill(stopwatch: Stopwatch) -> Iterator[dict[str, Any]]:
    """From the conv's output to the norm's input. fla is spared the gates, which ours computes."""
    weights, chunked = _gdn_weights(), chunked_gdn()
    for tokens in (256, 1024, 4096):
        mixed, a, b = _random(tokens, CHANNELS), _random(tokens, HEADS), _random(tokens, HEADS)
        state = _random(2, HEADS, DIM, DIM, dtype=torch.float32)
        q, k, v = (
            x.reshape(1, tokens, -1, DIM).contiguous()
            for x in mixed.split([KEY_HEADS * DIM, KEY_HEADS * DIM, HEADS * DIM], 1)
        )
        decay = -weights.a_log.float().exp() * F.softplus(a.float() + weights.dt_bias)
        options = {
            "initial_state": state[:1].mT.contiguous(),
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
        }
        peer = partial(chunked, q, k, v, g=decay[None], beta=b.sigmoid()[None], **options)
        ours = partial(
            delta_rule,
            mixed,
            a,
            b,
            weights,
            state,
            PrefillMetadata([Segment(0, tokens, 0, 0, 1)], mixed.device),
        )
        yield {"tokens": tokens, **_race([ours] * 4, [lambda peer=peer: peer()[0]] * 4, stopwatch)}  # type: ignore[misc]


def projections(stopwatch: Stopwatch) -> Iterator[dict[str, Any]]:
    """The merged shapes of Qwen3.5-0.8B and 4B with nothing fused, as `route` runs them with a plan, against
    cuBLAS.
    """
    device, sizes = harness.gpu(), set()
    for preset in ("qwen3.5-0.8b", "qwen3.5-4b"):
        config = load_config(preset)
        config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
        sizes |= {
            (sum(site.projection.shape.outputs), site.projection.shape.inputs)
            for site in bind(random_model(config, device)).linears()
        }
    linears, gpu = [bare_site(*size, device) for size in sorted(sizes)], jit.gpu_of(device)
    for tokens in (1, 8, 32, 64):
        compile_candidates((site.projection for site in linears), [tokens], gpu)
        times, shapes = [], {}
        for site in linears:
            subject, shape = Subject(site.projection, tokens), site.projection.shape
            tactic = winner(subject.try_all(candidates(shape, tokens, gpu), stopwatch))
            stock, us = (
                timing_of(trial).us for trial in subject.try_all([Stock(), tactic], stopwatch)
            )  # not the sample that chose
            times.append((stock, us))
            shapes[str(shape)] = f"{us} us against {stock}: {tactic}"
        gains = [stock / us for stock, us in times]
        yield {
            "tokens": tokens,
            "geometric_mean": round(statistics.geometric_mean(gains), 3),
            "least": round(min(gains), 3),
            "shapes": shapes,
        }


@torch.no_grad()
def main() -> None:
    parts = {part.__name__: part for part in (gdn_decode, projections, gdn_prefill)}
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--only", action="append", choices=parts, help="fla tunes itself for over a minute before gdn_prefill"
    )
    options, stopwatch = parser.parse_args(), Stopwatch(harness.gpu())
    torch.manual_seed(0)
    harness.write(
        {name: [*map(harness.shown, parts[name](stopwatch))] for name in options.only or parts},
        options.output,
    )


if __name__ == "__main__":
    main()
