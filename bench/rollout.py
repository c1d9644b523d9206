"""Times a whole RL rollout against vLLM, in one run: python -m bench.rollout --output FILE.

Each prompt is repeated once for each sample, and each row has a seeded length, the same for both engines.
Ours is one sampling `generate` in training mode, so each call pays for giving its memory back and for
capturing again. Random weights never choose to stop, so a stopping criterion ends our rows, which leaves the
sampling on the device; a stop token would cost less. vLLM gets a request with `max_tokens` for each row.
"""

import importlib.metadata
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import engines, harness

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = (64, 256), (100, 1000), 3


class Rollout(NamedTuple):
    prompts: list[list[int]]  # of each row
    lengths: list[int]


Roll = Callable[[Rollout], list[int]]  # gives the tokens that each row has got


def drawn(prompts: int, samples: int, seed: int) -> Rollout:
    """Every seed gives the same sizes, and other tokens, which no prefix cache holds."""
    sizes, tokens = random.Random(0), random.Random(seed)
    texts = [tokens.choices(range(1, 1000), k=sizes.randint(*PROMPT_TOKENS)) for _ in range(prompts)]
    rows = [text for text in texts for _ in range(samples)]
    return Rollout(rows, [sizes.randint(*NEW_TOKENS) for _ in rows])


def ours(name: str, folder: Path, rows: int) -> Roll:
    model = sd.accelerate(load_model(name, harness.gpu(), random_weights=True), strict=True)
    model.requires_grad_().train()
    beyond = model.config.get_text_config().vocab_size  # no row can choose it, so it marks the padding

    def roll(rollout: Rollout) -> list[int]:
        width = max(map(len, rollout.prompts))
        ids = torch.tensor(
            [[0] * (width - len(each)) + each for each in rollout.prompts], device=model.device
        )
        ends = width + torch.tensor(rollout.lengths, device=model.device)
        output = model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS[1],
            stopping_criteria=[lambda tokens, *_, **__: ends <= tokens.shape[1]],
            eos_token_id=beyond,
            pad_token_id=beyond,
        )
        if "chosen on the CPU" in (reason := model.generate.calls[-1].reason or ""):
            raise RuntimeError(reason)
        return (output[:, width:] != beyond).sum(1).tolist()

    return roll


def stock_vllm(name: str, folder: Path, rows: int) -> Roll:
    engine = engines.vllm_engine(
        folder,
        load_format="dummy",
        max_num_seqs=rows,
        max_model_len=PROMPT_TOKENS[1] + NEW_TOKENS[1],
        kv_cache_memory_bytes=max(rows, 16) * 3 * 2**26,  # enough that Qwen3.5-4B's rows never wait
    )
    import vllm

    def roll(rollout: Rollout) -> list[int]:
        params = [
            vllm.SamplingParams(temperature=1, max_tokens=length, ignore_eos=True, detokenize=False)
            for length in rollout.lengths
        ]
        prompts = [{"prompt_token_ids": each} for each in rollout.prompts]
        return [len(each.outputs[0].token_ids) for each in engine.generate(prompts, params, use_tqdm=False)]

    return roll


ENGINES = {"vllm": stock_vllm, "ours": ours}

_roll: Roll  # of an engine's process


def _start(engine: str, name: str, folder: Path, rows: int) -> None:
    global _roll
    _roll = ENGINES[engine](name, folder, rows)


def _seconds(rollout: Rollout) -> float:
    start = time.perf_counter()
    if (lengths := _roll(rollout)) != rollout.lengths:
        raise RuntimeError(f"the rows got {lengths} tokens, not {rollout.lengths}")
    return round(time.perf_counter() - start, 3)


def measure(name: str, prompts: int, samples: int, folder: Path) -> dict[str, Any]:
    """Each engine's first rollout compiles and plans, and is given apart."""
    engines.write_config(name, folder)
    rollouts = [drawn(prompts, samples, seed) for seed in range(1 + ROUNDS)]
    times = {engine: list[float]() for engine in ENGINES}
    with engines.processes(ENGINES) as workers:
        for start in [
            each.submit(_start, key, name, folder, prompts * samples) for key, each in workers.items()
        ]:
            start.result()
        for rollout in rollouts:
            for engine, own in times.items():
                own.append(workers[engine].submit(_seconds, rollout).result())
    seconds = {engine: statistics.median(own[1:]) for engine, own in times.items()}
    rows = [
        {"engine": engine, "seconds": seconds[engine], "first_seconds": first, "each_seconds": later}
        for engine, (first, *later) in times.items()
    ]
    sizes = {"model": name, "prompts": prompts, "samples": samples, "new_tokens": sum(rollouts[0].lengths)}
    speedup = round(seconds["vllm"] / seconds["ours"], 3)
    return harness.shown(sizes | {"engines": [*map(harness.shown, rows)], "speedup": speedup})


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b", metavar="PRESET")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    options, version = parser.parse_args(), importlib.metadata.version("vllm")
    with tempfile.TemporaryDirectory() as folder:
        rollout = measure(options.model, options.prompts, options.samples, Path(folder))
    harness.write({"installed_vllm": version, "rollout": rollout}, options.output)


if __name__ == "__main__":
    main()
