"""Times whole engines as users call them, in one run: python -m bench.engines --output FILE.

vLLM must be installed beside this package. Each engine has a process of its own. They start side by side, so
all must fit the GPU together, and are timed in turn.
"""

import contextlib
import importlib.metadata
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

import specialized_decode as sd
from specialized_decode.tools.loading import load_config, load_model

from . import harness
from .step import CONTEXT

SHORT, LONG = 16, 272  # new tokens of the two calls whose difference is timed
PROMPT = CONTEXT - (SHORT + LONG) // 2
BATCHES, ROUNDS = (1, 8), 4

K = TypeVar("K")
Generate = Callable[[torch.Tensor, int], object]  # so many greedy tokens after each prompt


def _generating(model: Any, ids: torch.Tensor, **options: Any) -> object:
    ids = ids.to(model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options)
    return output.tolist()


def ours(name: str, folder: Path) -> Generate:
    model = sd.accelerate(load_model(name, harness.gpu(), random_weights=True), strict=True)
    return lambda ids, count: _generating(model, ids, max_new_tokens=count)


def compiled_transformers(name: str, folder: Path) -> Generate:
    """A static cache and `torch.compile` with CUDA graphs, for each batch size by itself."""
    model = load_model(name, harness.gpu(), random_weights=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    compiled = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(dynamic=False)}

    def generate(ids: torch.Tensor, count: int) -> object:
        """A criterion ends the short call, since a smaller cache would be compiled for again."""

        def is_done(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return tokens.new_full((len(tokens),), tokens.shape[1] >= PROMPT + count, dtype=torch.bool)

        criteria = [is_done] if count < LONG else []
        return _generating(model, ids, max_new_tokens=LONG, stopping_criteria=criteria, **compiled)

    return generate


def vllm_engine(folder: Path | str, **options: Any) -> Any:
    """For one of `processes`, which shuts it down."""
    # Autotuning its prefill kernels takes minutes, and changes no decode step.
    os.environ.setdefault("VLLM_TRITON_FORCE_FIRST_CONFIG", "1")
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    import vllm

    usual = {
        "skip_tokenizer_init": True,
        "max_model_len": 2 * CONTEXT,
        "max_num_seqs": max(BATCHES),
        "kv_cache_memory_bytes": 2**31,
        "gpu_memory_utilization": 0.01,  # with a size for the cache, it is only held against the free memory
        "gdn_prefill_backend": "triton",
    }
    engine = vllm.LLM(str(folder), **usual | options)
    _at_end.callback(engine.llm_engine.engine_core.shutdown)
    return engine


def generate_with(engine: Any, ids: torch.Tensor, count: int) -> object:
    import vllm

    params = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return engine.generate([{"prompt_token_ids": row} for row in ids.tolist()], params, use_tqdm=False)


def stock_vllm(name: str, folder: Path) -> Generate:
    return partial(generate_with, vllm_engine(folder, load_format="dummy"))


ENGINES = {
    "transformers": compiled_transformers,
    "vllm": stock_vllm,
    "ours": ours,
}

# Of an engine's process.
_generate: Generate
_at_end = contextlib.ExitStack()


def _start(engine: str, name: str, folder: Path) -> None:
    global _generate
    _generate = ENGINES[engine](name, folder)
    for batch in BATCHES:
        _us_a_token(batch)


def call_seconds(generate: Generate, batch: int, length: int, count: int) -> float:
    """Each call has new prompts, which no prefix cache holds."""
    ids, start = torch.randint(1, 1000, (batch, length)), time.perf_counter()
    generate(ids, count)
    return time.perf_counter() - start


def us_a_token(generate: Generate, batch: int) -> float:
    long, short = (call_seconds(generate, batch, PROMPT, count) for count in (LONG, SHORT))
    return (long - short) / (LONG - SHORT) * 1e6


def _us_a_token(batch: int) -> float:
    return us_a_token(_generate, batch)


def _stop() -> None:
    _at_end.close()


@contextlib.contextmanager
def processes(keys: Iterable[K]) -> Iterator[dict[K, ProcessPoolExecutor]]:
    """One for each key's engine. They start their imports at once."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {key: stack.enter_context(ProcessPoolExecutor(1, spawn)) for key in keys}
        for worker in workers.values():
            worker.submit(int)
            stack.callback(worker.submit, _stop)
        yield workers


def write_config(name: str, folder: Path) -> None:
    """A preset's, with the dtypes and the MTP head of the published one."""
    config = load_config(name)
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.update({"architectures": [model.__name__], "dtype": "bfloat16", "mamba_ssm_dtype": "float32"})
    config.update({"mtp_num_hidden_layers": 1})
    config.save_pretrained(folder)


def measure(names: list[str], engines: list[str], root: Path) -> dict[str, list[dict[str, Any]]]:
    with processes((name, engine) for name in names for engine in engines) as workers:
        for name in names:
            write_config(name, root / name)
        starts = {key: each.submit(_start, key[1], key[0], root / key[0]) for key, each in workers.items()}
        for key, start in starts.items():
            if error := start.exception():
                print(f"{key[1]} is left out for {key[0]}: {error!r}", file=sys.stderr)
                del workers[key]
        times = {(*key, batch): list[float]() for key in workers for batch in BATCHES}
        for (name, engine, batch), own in [*times.items()] * ROUNDS:
            own.append(round(workers[name, engine].submit(_us_a_token, batch).result(), 1))
    found: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for (name, engine, batch), own in times.items():
        row = {"engine": engine, "batch": batch, "us": round(statistics.median(own), 1), "each_us": own}
        found[name].append(harness.shown(row))
    return found


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["qwen3.5-0.8b", "qwen3.5-4b"], metavar="PRESET")
    options, version = parser.parse_args(), importlib.metadata.version("vllm")
    with tempfile.TemporaryDirectory() as root:
        models = measure(options.models, [*ENGINES], Path(root))
    harness.write({"installed_vllm": version, "models": models}, options.output)


if __name__ == "__main__":
    main()
