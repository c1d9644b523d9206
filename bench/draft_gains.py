"""What drafts gain in whole calls, ours and vLLM's: python -m bench.draft_gains FOLDER --output FILE.

The checkpoint must have an MTP head, and be able to continue Python. Each of vLLM's engines has a
process of its own. They start side by side, so all must fit the GPU together, and are timed in turn.
"""

import argparse
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.engine.round_runner import Pace
from specialized_decode.tools.loading import load_model, load_tokenizer
from specialized_decode.tools.random_drafters import RandomMtp

from . import engines, harness
from .step import CONTEXT

GENERATED, PROMPTS = 256, 6
CASES = "greedy", "sampled", "streamer"  # the last is greedy, with a streamer that is not transformers'
DEPTHS = Pace.QUEUED.depths(7)  # among which our policy chooses
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen's defaults

_engine: Any  # of a vLLM process


def python_prompts(folder: str) -> list[list[int]]:
    ids, length = load_tokenizer(folder)(inspect.getsource(argparse)).input_ids, CONTEXT - GENERATED // 2
    return [ids[first : first + length] for first in range(0, 3 * PROMPTS * length, 3 * length)]


def tokens_per_s(generate: Callable[[list[int], int, int], object], prompts: list[list[int]]) -> float:
    """Of whole calls, less the time of calls for one token. `generate` takes a prompt, a count and a seed."""
    seconds = 0.0
    for seed, ids in enumerate(prompts):
        first, whole = (harness.seconds(partial(generate, ids, count, seed)) for count in (1, GENERATED + 1))
        seconds += whole - first
    return round(len(prompts) * GENERATED / seconds, 1)


def our_speed(model: Any, prompts: list[list[int]], case: str, *, lookup: bool) -> dict[str, Any]:
    options = {"do_sample": True} | SAMPLED if case == "sampled" else {"do_sample": False}
    most = "prompt_lookup_num_tokens" if lookup else "num_assistant_tokens"

    def generate(ids: list[int], count: int, seed: int, **drafts: Any) -> None:
        torch.manual_seed(seed)
        streamer = harness.Clock() if case == "streamer" else None
        prompt = torch.tensor([ids], device=model.device)
        model.generate(
            prompt, max_new_tokens=count, eos_token_id=None, streamer=streamer, **options, **drafts
        )

    timed = partial(generate, prompt_lookup_num_tokens=DEPTHS[-1]) if lookup else partial(generate)
    constant = partial(generate, prompts[0], num_assistant_tokens_schedule="constant")
    timed(prompts[0], GENERATED + 1, 0)  # plans, and grows the pools
    for depth in DEPTHS:  # captures
        constant(10, 0, **{most: depth})
    generate(prompts[0], 10, 0, use_mtp=False)
    speed = tokens_per_s(timed, prompts)
    calls = sd.report(model).to_dict()["calls"][-2 * len(prompts) :]
    assert all(call["path"] == "planned" for call in calls)
    counts = {name: sum(call[name] or 0 for call in calls) for name in ("drafted", "accepted", "rounds")}
    return {"tokens_per_s": speed} | counts


def ours(model: Any, prompts: list[list[int]]) -> Iterator[dict[str, Any]]:
    drafters: dict[str, Any] = {
        "none": None,
        "mtp": "auto",
        "random": RandomMtp(model.config),
        "lookup": None,
    }
    for drafter, draft in drafters.items():
        sd.accelerate(model, strict=True, draft=draft)
        for case in CASES:
            speed = our_speed(model, prompts, case, lookup=drafter == "lookup")
            yield harness.shown({"drafter": drafter, "case": case} | speed)


def _start_vllm(folder: str, drafts: int, prompts: list[list[int]]) -> None:
    global _engine
    head = {"method": "mtp", "num_speculative_tokens": drafts} if drafts else None
    _engine = engines.vllm_engine(folder, speculative_config=head, enable_prefix_caching=False)
    for case in CASES[:2]:
        _vllm_speed(prompts[:1], case)


def _vllm_speed(prompts: list[list[int]], case: str) -> float:
    import vllm

    options = (SAMPLED if case == "sampled" else {"temperature": 0}) | {
        "ignore_eos": True,
        "detokenize": False,
    }

    def generate(ids: list[int], count: int, seed: int) -> None:
        params = vllm.SamplingParams(max_tokens=count, **options)  # a seed would slow its sampler
        _engine.generate([{"prompt_token_ids": ids}], params, use_tqdm=False)

    return tokens_per_s(generate, prompts)


def vllms(folder: str, depths: list[int], prompts: list[list[int]]) -> Iterator[dict[str, Any]]:
    with engines.processes(depths) as workers:
        for start in [each.submit(_start_vllm, folder, drafts, prompts) for drafts, each in workers.items()]:
            start.result()
        for drafts, worker in workers.items():
            for case in CASES[:2]:
                speed = worker.submit(_vllm_speed, prompts, case).result()
                yield harness.shown({"drafts": drafts, "case": case, "tokens_per_s": speed})


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("checkpoint", metavar="FOLDER")
    parser.add_argument("--vllm", nargs="+", type=int, metavar="DRAFTS", help="also time vLLM with so many")
    options = parser.parse_args()
    prompts = python_prompts(options.checkpoint)
    found: dict[str, Any] = {"ours": [*ours(load_model(options.checkpoint, harness.gpu()), prompts)]}
    if options.vllm:
        found["installed_vllm"] = importlib.metadata.version("vllm")
        found["vllm"] = [*vllms(options.checkpoint, options.vllm, prompts)]
    harness.write(found, options.output)


if __name__ == "__main__":
    main()
