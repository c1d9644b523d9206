"""Multi-item scoring against scoring each query + item on its own: python -m bench.scoring --output FILE."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness
from .peers import chunked_gdn

CASES = [(120, 10, 180), (2000, 100, 20)]  # the query's tokens, the items, and each one's tokens
LABELS = list(range(1000, 1008))
MOST_CALLS, LEAST_CALLS, SECONDS = 100, 3, 3.0
STOCK_TOKENS = 20480  # in one batch of transformers


def timed(call: Callable[[], Tensor], items: int, seconds: float = SECONDS) -> dict[str, Any]:
    """From lists of ids to scores on the host, after two calls that warm up, or one if it is slow."""
    start = time.perf_counter()
    call().cpu()
    if time.perf_counter() - start < 0.5:
        call().cpu()
    torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), list[float]()
    while len(times) < LEAST_CALLS or (len(times) < MOST_CALLS and sum(times) < seconds):
        start = time.perf_counter()
        call().cpu()
        times.append(time.perf_counter() - start)
    return {
        "calls": len(times),
        "items_per_s": round(items / statistics.mean(times), 1),
        "p50_ms": round(1e3 * statistics.median(times), 2),
        "p99_ms": round(1e3 * statistics.quantiles(times, n=100, method="inclusive")[-1], 2),
        "peak_mb": round((torch.cuda.max_memory_allocated() - before) / 1e6),
    }


class Transformers:
    """At its best: with fla's delta rule, in batches, with no cache, the last logits alone, and in a graph if
    it can be.
    """

    def __init__(self, model: Any, sequences: list[list[int]]) -> None:
        modeling = sys.modules[type(model).__module__]
        self._sequences, self._device, count = sequences, model.device, len(sequences)
        self._rows = max(
            rows
            for rows in range(1, count + 1)
            if count % rows == 0 and rows * len(sequences[0]) <= STOCK_TOKENS
        )

        def scores(batch: Tensor) -> Tensor:
            """The patch ends with the call, since our step refuses a patched model."""
            with mock.patch.object(modeling, "torch_chunk_gated_delta_rule", _with_fla, create=True):
                logits = model(input_ids=batch, use_cache=False, logits_to_keep=1).logits
            return logits[:, -1].float().softmax(1)[:, labels]

        labels, first = (
            torch.tensor(LABELS, device=model.device),
            torch.tensor(sequences[: self._rows], device=model.device),
        )
        scores(first)
        self.step = sd.capture(scores, first)

    def __call__(self) -> Tensor:
        return torch.cat(
            [*map(self.step, torch.tensor(self._sequences, device=self._device).split(self._rows))]
        )


def _with_fla(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **_: Any) -> Any:
    return chunked_gdn()(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)


def draw(model: Any, *size: int) -> list[Any]:
    return torch.randint(model.config.vocab_size, size).tolist()


def compare(model: Any) -> Iterator[dict[str, Any]]:
    for tokens, count, length in CASES:
        query, items = draw(model, tokens), draw(model, count, length)
        whole = [query + item for item in items]
        shared, alone, peer = (
            partial(sd.score, model, query, items, LABELS),
            partial(sd.score, model, [], whole, LABELS),
            Transformers(model, whole),
        )
        ours, stock = shared().log(), peer().log()
        if (
            not (distance := float((ours - stock).norm() / (stock - stock.mean(0)).norm())) < 0.5
        ):  # unrelated ones are 1.4 apart
            sys.exit(f"the scores disagree: they are {distance:.3f} apart")
        case = {"query": tokens, "items": count, "item": length}
        yield case | {"way": "shared query", "distance": round(distance, 3)} | timed(shared, count)
        yield case | {"way": "each on its own"} | timed(alone, count)
        yield case | {"way": "transformers", "graph": peer.step.captured} | timed(peer, count)


def scaling(model: Any) -> Iterator[dict[str, Any]]:
    for tokens, count, length in CASES:
        for many in (count, 10 * count, 30 * count):
            call = partial(sd.score, model, draw(model, tokens), draw(model, many, length), LABELS)
            yield {"query": tokens, "items": many, "item": length, **timed(call, many, 0.5)}


def choices(model: Any) -> Iterator[dict[str, Any]]:
    """Single-token items against a query that is already in a slot."""
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [draw(model, 2000)])

    def call(items: list[Any]) -> Tensor:
        return decoder.score([slot], [items], LABELS)[0]

    for count in (4, 8):
        yield {"query": 2000, "items": count, "item": 1, **timed(partial(call, draw(model, count, 1)), count)}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b")
    options = parser.parse_args()
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    torch.manual_seed(0)
    results = {part.__name__: [*map(harness.shown, part(model))] for part in (compare, scaling, choices)}
    harness.write({"model": options.model, **results}, options.output)


if __name__ == "__main__":
    main()
