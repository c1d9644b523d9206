"""Times your installed vLLM without and with the plug-in: python -m bench.in_vllm [MODEL ...] --output FILE.

A model is a preset, which gets random weights, or a checkpoint's folder. With "+mtp" after it, its head
drafts three tokens. The two engines start one after the other, and are timed in turn. If they do not fit the
GPU together, pass --apart. With --cold, the plug-in's engine starts twice: on an empty cache, and on what
that start left.
"""

import importlib.metadata
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from . import engines, harness
from .engines import PROMPT, SHORT

ROUNDS, PROFILED, DRAFTS = 4, 48, 3


class Profiling:
    """vLLM mixes this into its worker."""

    execute_model: Any

    def begin_profile(self) -> None:
        """Steps are counted in the worker: a wrapper in its model runner would bring vLLM's LM head back."""
        stock, self._steps = self.execute_model, 0

        def counted(scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            self._steps += scheduled.total_num_scheduled_tokens > 0
            return stock(scheduled, *args, **kwargs)

        self.execute_model = counted
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def end_profile(self) -> dict[str, Any]:
        """The steps, the time in which any kernel ran, and our kernels' names."""
        torch.cuda.synchronize()
        self._profile.stop()
        del self.execute_model
        events: Any = self._profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        kernels = [each for each in events if each.device_type().name == "CUDA"]
        busy = until = 0
        for start, end in sorted((each.start_ns(), each.end_ns()) for each in kernels):
            busy, until = busy + max(0, end - max(start, until)), max(until, end)
        ours = sorted({each.name() for each in kernels if each.name().startswith("sd_")})
        return {"steps": self._steps, "busy_us": busy / 1e3, "ours": ours}

    def bytes_held(self) -> int:
        """By this process's allocator."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()


_engine: Any  # of this process


def start(model: str, scratch: Path, batch: int, plugged: bool, own_cache: bool = False) -> dict[str, Any]:
    global _engine
    os.environ["SPECIALIZED_DECODE"] = str(int(plugged))
    if own_cache:
        os.environ["SPECIALIZED_DECODE_CACHE"] = str(scratch / "cache")
    name, options = model.removesuffix("+mtp"), dict[str, Any]()
    if model != name:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": DRAFTS}
    if not (folder := Path(name)).is_dir():
        engines.write_config(name, folder := scratch / f"{model}-{plugged}")
        options["load_format"] = "dummy"
    began, size = time.perf_counter(), 2**31 + batch * 2**28
    options |= {"max_num_seqs": batch, "kv_cache_memory_bytes": size}
    _engine = engines.vllm_engine(folder, worker_extension_cls="bench.in_vllm.Profiling", **options)
    seconds, (held,) = time.perf_counter() - began, _engine.collective_rpc("bytes_held")
    return {"plug_in": plugged, "start_s": round(seconds, 1), "mb": round(held / 1e6)}


def _generate(ids: torch.Tensor, count: int) -> object:
    return engines.generate_with(_engine, ids, count)


def wall_us(batch: int) -> float:
    """For a token of each request."""
    engines.call_seconds(_generate, batch, PROMPT, SHORT)
    return round(engines.us_a_token(_generate, batch), 1)


def busy(batch: int) -> dict[str, Any]:
    """For a step."""

    def profiled(count: int) -> dict[str, Any]:
        _engine.collective_rpc("begin_profile")
        engines.call_seconds(_generate, batch, PROMPT, count)
        return _engine.collective_rpc("end_profile")[0]

    short, long = profiled(SHORT), profiled(SHORT + PROFILED)
    us = (long["busy_us"] - short["busy_us"]) / (long["steps"] - short["steps"])
    return {"busy_us": round(us, 1), "our_kernels": long["ours"]}


def timed(workers: dict[bool, ProcessPoolExecutor], batches: list[int]) -> Iterator[dict[str, Any]]:
    """The engines take turns to go first. The profiler comes last, since it slows all that follows it."""
    times = {(batch, plugged): list[float]() for batch in batches for plugged in workers}
    for index, batch in itertools.product(range(ROUNDS), batches):
        for plugged in sorted(workers, reverse=bool(index % 2)):
            times[batch, plugged].append(workers[plugged].submit(wall_us, batch).result())
    for (batch, plugged), own in times.items():
        row = {"batch": batch, "plug_in": plugged, "us": round(statistics.median(own), 1), "each_us": own}
        yield harness.shown(row | workers[plugged].submit(busy, batch).result())


def measure(model: str, batches: list[int], groups: list[list[bool]], *, cold: bool) -> dict[str, Any]:
    """The engines of a group are loaded at the same time."""
    starts, steps = [], list[dict[str, Any]]()
    for group in groups:
        with tempfile.TemporaryDirectory() as scratch, engines.processes(group) as workers:
            for plugged, each in workers.items():
                arguments = model, Path(scratch), max(batches), plugged, cold
                if cold and plugged:
                    with engines.processes([True]) as first:
                        began = first[True].submit(start, *arguments)
                        starts.append(harness.shown(began.result() | {"cold": True}))
                starts.append(harness.shown(each.submit(start, *arguments).result()))
            steps += timed(workers, batches)
    return {"starts": starts, "steps": sorted(steps, key=lambda row: (row["batch"], row["plug_in"]))}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["qwen3.5-4b", "qwen3.5-4b+mtp"], metavar="MODEL")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--apart", action="store_true", help="end the first engine before the second starts")
    parser.add_argument("--cold", action="store_true", help="also time a start on an empty cache")
    options = parser.parse_args()
    groups = [[False], [True]] if options.apart else [[False, True]]
    models = {model: measure(model, options.batches, groups, cold=options.cold) for model in options.models}
    harness.write({"installed_vllm": importlib.metadata.version("vllm"), "models": models}, options.output)


if __name__ == "__main__":
    main()
