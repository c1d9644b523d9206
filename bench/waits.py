"""What a user waits for before decoding: start-up, planning and prefill. python -m
bench.waits --output FILE.
"""

import gc
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.planner import shipped
from specialized_decode.tools.loading import load_model

from . import harness

PROMPT = 1024


def start_up(model: Any) -> float:
    """To the second token, so that the capture counts too."""
    ids = torch.ones(1, 32, dtype=torch.long, device=model.device)
    return harness.seconds(
        lambda: sd.accelerate(model, strict=True).generate(
            ids, attention_mask=ids, max_new_tokens=2, eos_token_id=None
        )
    )


def start_up_unshipped(model: Any) -> float:
    shipped.FOLDER = Path(os.devnull)
    return start_up(model)


def full_plan(model: Any) -> float:
    return harness.seconds(lambda: sd.make_plan(model))


def _prefills(model: Any, lengths: Iterable[int]) -> list[float]:
    """After one longer prompt, which loads the kernels and grows the pools."""
    decoder, times = sd.Decoder(model), []
    for length in (PROMPT + 64, *lengths):
        slot = decoder.open()
        times.append(harness.seconds(partial(decoder.prefill, [slot], [range(length)])))
        decoder.close(slot)
    return times[1:]


def prefill(model: Any) -> float:
    return statistics.median(_prefills(model, [PROMPT] * 9))


def slowest_new_length(model: Any) -> float:
    return max(_prefills(model, [1, 17, 500, PROMPT - 1, PROMPT, PROMPT + 1]))


def _on_model(measure: Callable[[Any], float], name: str, caches: Path) -> float:
    os.environ.update(
        SPECIALIZED_DECODE_CACHE=str(caches / "ours"),
        TRITON_CACHE_DIR=str(caches / "triton"),
        CUDA_CACHE_DISABLE="1",
    )
    model = load_model(name, harness.gpu(), random_weights=True)
    gc.collect()  # one is due after the imports, and in a forked process it copies every page that it visits
    return measure(model)


def in_new_process(measure: Callable[[Any], float], name: str, caches: Path) -> float:
    """This process must not have used the GPU yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return round(pool.submit(_on_model, measure, name, caches).result(), 4)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b")
    options, seconds = parser.parse_args(), dict[str, float]()
    with tempfile.TemporaryDirectory() as folder:
        for label, measure, caches in (
            ("start-up, empty caches", start_up, "first"),
            ("start-up, warm caches", start_up, "first"),
            (f"prefill of {PROMPT} tokens", prefill, "first"),
            ("the slowest prefill at a new length", slowest_new_length, "first"),
            ("start-up, empty caches and no shipped plan", start_up_unshipped, "second"),
            ("full plan, empty caches", full_plan, "third"),
        ):
            seconds |= harness.shown({label: in_new_process(measure, options.model, Path(folder, caches))})
    harness.write({"model": options.model, "cpus": os.cpu_count(), "seconds": seconds}, options.output)


if __name__ == "__main__":
    main()
