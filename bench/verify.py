"""What a verify step costs, and what prompt lookup gains on a trained model: python -m bench.verify
--checkpoint FOLDER.
"""

import inspect
import statistics
import textwrap
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model, load_tokenizer

from . import harness
from .step import CONTEXT, ROUNDS, randomize, replay_us

GENERATED = 256
WIDTHS, CONTEXTS = (2, 4, 8, 16), (CONTEXT, 32768)
_CODE = inspect.getsource(textwrap.indent)
PROMPTS = {"repeats": _CODE * 3 + _CODE[:60], "does not repeat": _CODE[:400]}


def step_costs(host: Any, context: int) -> dict[str, Any]:
    """At batch 1, with the inputs' upload, and for a verify step with accepting all its tokens."""
    engine = sd.Decoder(host, max_sequences=1, max_tokens=context + 2 * max(WIDTHS))._runner
    with engine.session():
        slots = engine.cache.open()
        engine.cache.reserve({slots[0]: context + max(WIDTHS)})
        engine.cache.lengths[slots[0]] = context - 1
        randomize(engine.cache)
        plain = engine.prepare(1)

        def one() -> None:
            plain.load(slots, [1])
            plain.run()

        def several(count: int) -> None:
            engine.verify(slots, [list(range(count))])
            engine.accept(slots, [count])
            engine.cache.lengths[slots[0]] -= count

        steps = {1: one} | {count: partial(several, count) for count in WIDTHS}
        rounds = [[replay_us(step) for step in steps.values()] for _ in range(ROUNDS)]
    times = zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    return {"context": context} | {f"us_at_{count}": round(us, 1) for count, us in times}


def lookup_gains(folder: str, device: torch.device) -> Iterator[dict[str, Any]]:
    model, tokenizer = (
        sd.accelerate(load_model(folder, device), strict=True, draft=None),
        load_tokenizer(folder),
    )

    def tokens_per_s(ids: torch.Tensor, seed: int, **options: Any) -> float:
        torch.manual_seed(seed)
        model.generate(
            ids,
            max_new_tokens=GENERATED + 1,
            eos_token_id=None,
            streamer=(clock := harness.Clock()),
            **options,
        )
        return GENERATED / (clock.times[-1] - clock.times[1])

    for prompt, text in PROMPTS.items():
        ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
        for options in ({"do_sample": False}, {"do_sample": True, "top_k": 20}):
            plain, drafted, calls = [], [], []
            for seed in [*range(ROUNDS)] * 2:  # the first half captures
                plain.append(tokens_per_s(ids, seed, **options))
                drafted.append(tokens_per_s(ids, seed, **options, prompt_lookup_num_tokens=7))
                calls.append(sd.report(model).to_dict()["calls"][-1])
            before, after = (statistics.harmonic_mean(each[ROUNDS:]) for each in (plain, drafted))
            counts = {
                name: sum(call[name] for call in calls[ROUNDS:]) / ROUNDS for name in ("drafted", "accepted")
            }
            speeds = {
                "plain_tokens_per_s": round(before),
                "tokens_per_s": round(after),
                "speedup": round(after / before, 3),
            }
            yield {"prompt": prompt, "sampled": options["do_sample"]} | counts | speeds


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="qwen3.5-4b")
    parser.add_argument("--checkpoint", help="a trained model that can continue Python")
    options, device = parser.parse_args(), harness.gpu()
    host = load_model(options.model, device, random_weights=True)
    costs = [harness.shown({"model": options.model} | step_costs(host, context)) for context in CONTEXTS]
    gains = [*map(harness.shown, lookup_gains(options.checkpoint, device))] if options.checkpoint else []
    harness.write({"steps": costs, "lookup": gains}, options.output)


if __name__ == "__main__":
    main()
