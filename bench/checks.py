"""What checking the model costs a call and a token: python -m bench.checks --output FILE.

Each case runs as it is and with every watch switched off, in turns.
"""

import contextlib
import statistics
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import specialized_decode as sd
from specialized_decode.hosts.loading import load_model
from specialized_decode.models.proof.watch import Watch

from . import harness

PROMPT, GENERATED, ROUNDS = 16, 128, 9


def cases(model: Any) -> dict[str, tuple[int, Callable[[], object]]]:
    """Each with the number of calls or tokens that one run stands for."""
    ids = torch.randint(model.config.vocab_size, (1, PROMPT), device=model.device)
    decoder = sd.Decoder(model)

    def generate(count: int, **options: Any) -> None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, **options)

    def steps() -> None:
        logits = decoder.prefill([slot := decoder.open()], ids)
        for _ in range(GENERATED):
            logits = decoder.step([slot], logits.argmax(-1))
        decoder.close(slot)

    return {
        "a call of two tokens": (8, lambda: [generate(2) for _ in range(8)]),
        "a token": (GENERATED, lambda: generate(GENERATED)),
        "a token, with your own streamer": (GENERATED, lambda: generate(GENERATED, streamer=harness.Clock())),
        "a token, with your own processor": (GENERATED, lambda: generate(GENERATED, logits_processor=[lambda _, x: x])),
        "a step of a Decoder": (GENERATED, steps),
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b")
    options, rows = parser.parse_args(), []
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    for case, (count, run) in cases(model).items():
        times: dict[bool, list[float]] = {True: [], False: []}
        for checked in [True, False] * (ROUNDS + 1):
            with contextlib.nullcontext() if checked else mock.patch.object(Watch, "changed", lambda _: False):
                times[checked].append(harness.seconds(run) * 1e6 / count)
        us, unchecked_us = (round(statistics.median(each[1:]), 1) for each in times.values())
        rows.append(harness.shown({"case": case, "us": us, "unchecked_us": unchecked_us}))
    look_us = min(timeit.repeat(vars(model)["generate"].engine.is_stale, number=100)) * 1e4
    harness.write(harness.shown({"model": options.model, "one_look_us": round(look_us), "cases": rows}), options.output)


if __name__ == "__main__":
    main()
