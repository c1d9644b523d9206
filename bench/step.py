"""Measures the roof, the stock graph and our step in one run: python -m bench.step --output FILE."""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.models.binding import bind
from specialized_decode.models.model import Model
from specialized_decode.models.parts import Experts
from specialized_decode.operands import GdnState, Pages
from specialized_decode.ops.mixers import state_bytes
from specialized_decode.planner.roof import roof_gb_per_s
from specialized_decode.tactics import Stock
from specialized_decode.tools.loading import load_model

from . import harness
from .stock_graph import StockModel

DEFAULT_CASES = [
    "qwen3.5-0.8b:1,8",
    "qwen3.5-4b:1,8,32,64,1@32768",
    "qwen3.5-9b:1",
    "llama-3.2-1b:1@96",
    "qwen3-8b:1@576",
]
DEFAULT_CASES += ["qwen3.5-35b-a3b:1,8"]  # 70 GB
CONTEXT = 1024
ROUNDS, REPLAYS = 5, 8
GENERATED = 256


def step_bytes(engine: ModelRunner, batch: int, context: int) -> int:
    """Weights other than experts, the GDN state that is moved, and keys and values read."""
    shapes, tactics = (
        (site.projection.shape for site in engine.tactics.model_for(batch).linears()),
        engine.tactics.for_batch(batch),
    )
    weights = sum(shape.bytes_read(tactics.get(shape, Stock())) for shape in shapes)
    return weights + sum(state_bytes(state, batch, context) or 0 for state in engine.prepare(batch).states())


def replay_us(replay: Callable[[], object]) -> float:
    """From token to token, so the gap between two graphs counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    replay()
    start.record()
    for _ in range(REPLAYS):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / REPLAYS


def captured(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph


def randomize(sequences: CacheManager) -> None:
    for pool in (pool for state in sequences.states() for pool in state[:2] if pool is not None):
        pool.normal_(std=0.1)


def random_states(model: Model, batch: int, context: int) -> tuple[list[Pages | GdnState], list[int]]:
    sequences = CacheManager(model.spec, model.embedding, batch, batch * context)
    sequences.reserve(dict.fromkeys(slots := sequences.open(batch), context))
    randomize(sequences)
    return sequences.states(), slots


def stock_alone(host: Any, sizes: list[tuple[int, int]]) -> Iterator[dict[str, float]]:
    """The times by expert path.

    To be run first. In a process that has held several graphs, each node of one without PDL takes up to 0.6
    us longer.
    """
    stock_model = StockModel(host, model := bind(host))
    for batch, context in sizes:
        states, slots = random_states(model, batch, context)
        times = {}
        for path in stock_model.paths:
            tokens = torch.randint(model.spec.vocabulary, (batch,), device=host.device)
            graph = captured(stock := stock_model.step(states, slots, context, tokens, path))
            times[path] = round(statistics.median(replay_us(graph.replay) for _ in range(ROUNDS)), 1)
            del graph, stock
        yield times


@contextlib.contextmanager
def tied_routers(model: Model) -> Iterator[None]:
    """Every token then takes the first experts.

    With random weights, one choice that rounding has changed changes many more in later layers. After four
    layers, transformers in BF16 is 0.4 from itself in FP32.
    """
    routers = [
        layer.feed_forward.weights.router for layer in model.layers if isinstance(layer.feed_forward, Experts)
    ]
    kept = [router.clone() for router in routers]
    for router in routers:
        router.zero_()
    yield
    for router, values in zip(routers, kept, strict=True):
        router.copy_(values)


def compare_steps(
    host: Any, sizes: list[tuple[int, int]], alone: list[dict[str, float]], roof: float
) -> Iterator[dict[str, Any]]:
    stock_model = None
    for (batch, context), by_path in zip(sizes, alone, strict=True):
        path = min(by_path, key=by_path.__getitem__)
        decoder = sd.Decoder(host, max_sequences=batch, max_tokens=batch * (context + REPLAYS + 2))
        engine, slots = decoder._runner, [decoder.open() for _ in range(batch)]
        ids = torch.randint(
            engine.model.spec.vocabulary, (batch, context), generator=torch.Generator().manual_seed(0)
        )
        decoder.prefill(slots, ids[:, :-1])
        engine.cache.reserve(dict.fromkeys(slots, REPLAYS + 2))

        stock_model = stock_model or StockModel(host, engine.model)
        stock = stock_model.step(
            engine.cache.states(), slots, context, ids[:, -1].to(host.device, copy=True), path
        )
        ours = engine.prepare(batch)
        ours.load(slots, ids[:, -1].tolist())
        with tied_routers(engine.model):
            expected = stock().float()
            distance = harness.checked_distance(ours.run()[:batch], expected)

        graph, stock_times, our_times = captured(stock), [], []
        for _ in range(ROUNDS):
            stock_times.append(replay_us(graph.replay))
            ours.load(slots, ids[:, -1].tolist())
            our_times.append(replay_us(ours.run))
        beside_us, us = statistics.median(stock_times), statistics.median(our_times)
        expert_sizes = list[int]()
        for _ in range(REPLAYS if path else 0):
            stock(expert_sizes)
        stock_us, size = (
            min(by_path[path], beside_us),
            step_bytes(engine, batch, context) + sum(expert_sizes) // REPLAYS,
        )
        yield {
            "batch": batch,
            "context": context,
            "step_mb": round(size / 1e6),
            "stock_us": round(stock_us, 1),
            "stock_alone_us": by_path[path],
            **({"stock_experts": path, "stock_us_by_experts": by_path} if path else {}),
            "stock_beside_us": round(beside_us, 1),
            "us": round(us, 1),
            "spread_us": round(max(our_times) - min(our_times), 1),
            "speedup": round(stock_us / us, 3),
            "stock_share": round(size / stock_us / 1e3 / roof, 3),
            "share": round(size / us / 1e3 / roof, 3),
            "logits_distance": round(distance, 4),
            "tactics": {str(shape): str(tactic) for shape, tactic in ours.tactics.items()},
        }


def held_bytes() -> int:
    """Live tensors, the whole of the graphs' pools, and what the driver holds for modules and graphs.

    Not torch's free gaps.
    """
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    ordinary = [each for each in torch.cuda.memory_snapshot() if not any(each["segment_pool_id"])]
    return total - free - sum(each["total_size"] - each["allocated_size"] for each in ordinary)


def time_generate(host: Any, context: int, *, pack_weights: bool = False) -> dict[str, Any]:
    """What a user of `accelerate` sees at batch 1, over tokens whose mean context is `context`, and the
    memory it keeps.
    """
    before = held_bytes()
    count = min(GENERATED, max(2, 2 * context - 64))
    ids = torch.ones(1, context - count // 2, dtype=torch.long, device=host.device)
    sd.accelerate(host, strict=True, pack_weights=pack_weights)
    for _ in range(2):
        host.generate(
            ids,
            attention_mask=ids,
            max_new_tokens=count + 1,
            eos_token_id=None,
            streamer=(clock := harness.Clock()),
        )
    held = held_bytes() - before
    state = vars(host)["generate"].runners.own.cache.nbytes
    sd.restore(host)
    return {
        "us_per_token": round((clock.times[-1] - clock.times[1]) * 1e6 / count, 1),
        "prompt_tokens": ids.shape[1],
        "new_tokens": count,
        "weights_mb": round(sum(parameter.nbytes for parameter in host.parameters()) / 1e6),
        "state_and_pages_mb": round(state / 1e6),
        "other_mb": round((held - state) / 1e6),
    }


def parse_case(case: str) -> tuple[str, list[tuple[int, int]]]:
    name, _, sizes = case.partition(":")
    parts = (size.partition("@") for size in (sizes or "1").split(","))
    return name, [(int(batch), int(context or CONTEXT)) for batch, _, context in parts]


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH@CONTEXT")
    options, device = parser.parse_args(), harness.gpu()
    cases = [*map(parse_case, options.cases)]
    alone = [[*stock_alone(load_model(name, device, random_weights=True), sizes)] for name, sizes in cases]
    roof, models = roof_gb_per_s(device), {}
    for (name, sizes), times in zip(cases, alone, strict=True):
        host = load_model(name, device, random_weights=True)
        generate = harness.shown({"model": name} | time_generate(host, sizes[0][1]))
        models[name] = {
            "generate": generate,
            "steps": [*map(harness.shown, compare_steps(host, sizes, times, roof))],
        }
        del host
        gc.collect()
    harness.write({"roof_gb_per_s": round(roof), "models": models}, options.output)


if __name__ == "__main__":
    main()
