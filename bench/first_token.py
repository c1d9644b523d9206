"""Times the first token after short prompts, and long prompts against whole vLLM:
python -m bench.first_token --vllm tuned --output FILE.

Every time runs from the call to a token on the CPU, at batch 1. Each prompt is new, so no prefix cache holds
it. The engines have a process each, and take turns.
"""

import importlib.metadata
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import engines, harness

SHORT_PROMPTS, LONG_PROMPTS = (16, 1024), (8192, 32768)
WARM_UPS, CALLS, LONG_CALLS = 4, 31, 3
STEPS = 128  # whose mean is the plain step

# Of an engine's process.
_model: Any
_generate: engines.Generate


def _prompt(tokens: int) -> torch.Tensor:
    return torch.randint(1, 1000, (1, tokens))


def _start_ours(name: str) -> None:
    global _model, _generate
    _model = sd.accelerate(load_model(name, harness.gpu(), random_weights=True), strict=True, draft=None)
    _generate = _generate_ours


def _generate_ours(ids: torch.Tensor, count: int) -> object:
    return _model.generate(**_inputs(ids), max_new_tokens=count).tolist()


def _inputs(ids: torch.Tensor) -> dict[str, Any]:
    ids = ids.to(_model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "eos_token_id": None}


def _start_vllm(folder: Path, is_tuned: bool, gdn_backend: str) -> None:
    global _generate
    os.environ["VLLM_TRITON_FORCE_FIRST_CONFIG"] = "0" if is_tuned else "1"
    engine = engines.vllm_engine(
        folder,
        load_format="dummy",
        max_model_len=max(LONG_PROMPTS) + 16,
        max_num_seqs=1,
        kv_cache_memory_bytes=2**33,
        gdn_prefill_backend=gdn_backend,
    )
    _generate = partial(engines.generate_with, engine)


def _ms_of_call(tokens: int, count: int = 1) -> float:
    ids, start = _prompt(tokens), time.perf_counter()
    _generate(ids, count)
    return (time.perf_counter() - start) * 1e3


def _to_return(tokens: int) -> float:
    inputs = _inputs(_prompt(tokens))
    return harness.seconds(lambda: _model.generate(**inputs, max_new_tokens=1))


def _to_streamer(tokens: int) -> float:
    inputs, clock = _inputs(_prompt(tokens)), harness.Clock()
    torch.cuda.synchronize()
    start = time.perf_counter()
    _model.generate(**inputs, max_new_tokens=4, streamer=clock)
    return clock.times[1] - start


def _to_iterator(scheduler: sd.Scheduler, tokens: int) -> float:
    (prompt,), params = _prompt(tokens).tolist(), sd.SamplingParams(4, 0, stop_token_ids=())
    start = time.perf_counter()
    next(iter(request := scheduler.submit(prompt, params)))
    seconds = time.perf_counter() - start
    request.result()
    return seconds


def _median(measure: Callable[[], float], calls: int) -> float:
    return statistics.median([measure() for _ in range(WARM_UPS + calls)][WARM_UPS:])


def _first_tokens() -> dict[str, Any]:
    shortest, rows = min(SHORT_PROMPTS), []
    step = _median(lambda: (_ms_of_call(shortest, 2 + STEPS) - _ms_of_call(shortest, 2)) / STEPS, LONG_CALLS)
    with sd.Scheduler(_model, draft=None) as scheduler:
        ways: dict[str, Callable[[int], float]] = {
            "generate, max_new_tokens=1": _to_return,
            "generate, streamer": _to_streamer,
            "Scheduler": partial(_to_iterator, scheduler),
        }
        for tokens in SHORT_PROMPTS:
            for way, measure in ways.items():
                ms = _median(partial(measure, tokens), CALLS) * 1e3
                row = {"way": way, "prompt": tokens, "ms": round(ms, 2), "steps": round(ms / step, 2)}
                rows.append(harness.shown(row))
    return harness.shown({"step_ms": round(step, 3), "first_token": rows})


def measure(name: str, folder: Path, vllm: str | None, gdn_backend: str) -> dict[str, Any]:
    """The short prompts are timed once vLLM has started, which would else take the CPU from them."""
    with engines.processes(["ours", *(["vllm"] if vllm else [])]) as workers:
        starts = [workers["ours"].submit(_start_ours, name)]
        if vllm:
            engines.write_config(name, folder)
            starts.append(workers["vllm"].submit(_start_vllm, folder, vllm == "tuned", gdn_backend))
        for start in starts:
            start.result()
        found, rows = workers["ours"].submit(_first_tokens).result(), []
        for tokens in LONG_PROMPTS:
            times = {engine: list[float]() for engine in workers}
            for engine, own in [*times.items()] * (1 + LONG_CALLS):
                own.append(round(workers[engine].submit(_ms_of_call, tokens).result(), 2))
            ms = {f"{engine}_ms": statistics.median(own[1:]) for engine, own in times.items()}
            gain = {"gain": round(ms["vllm_ms"] / ms["ours_ms"], 3)} if vllm else {}
            rows.append(harness.shown({"prompt": tokens, **ms, **gain, "each_ms": times}))
    return found | {"prefill": rows}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b", metavar="PRESET")
    parser.add_argument(
        "--vllm",
        choices=["tuned", "untuned"],
        help="time vLLM too; untuned saves minutes of tuning its Triton kernels, and may slow it",
    )
    parser.add_argument("--gdn-backend", default="triton", help="vLLM's gdn_prefill_backend")
    options, about = parser.parse_args(), {}
    if options.vllm:
        version = importlib.metadata.version("vllm")
        about = {"installed_vllm": version, "vllm_kernels": options.vllm, "gdn_backend": options.gdn_backend}
    with tempfile.TemporaryDirectory() as folder:
        found = measure(options.model, Path(folder), options.vllm, options.gdn_backend)
    harness.write({"model": options.model} | about | found, options.output)


if __name__ == "__main__":
    main()
