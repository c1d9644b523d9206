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
from specialized_decode.models.proof.watch import Watch
from specialized_decode.tools.loading import load_model

from . import harness

PROMPT, GENERATED, ROUNDS = 16, 64, 7


class Counting(harness.Clock):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.total = torch.zeros((), device=device)

    def put(self, tokens: object) -> None:
        self.total += 1


def cases(model: Any) -> dict[str, Callable[[int], object]]:
    """Each generates so many tokens."""
    ids = torch.randint(model.config.vocab_size, (1, PROMPT), device=model.device)
    decoder = sd.Decoder(model)

    def generate(count: int, **options: Any) -> None:
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None, **options
        )

    def steps(count: int) -> None:
        logits = decoder.prefill([slot := decoder.open()], ids)
        for _ in range(count - 1):
            logits = decoder.step([slot], logits.argmax(-1))
        decoder.close(slot)

    return {
        "generate": generate,
        "with your own streamer": lambda count: generate(count, streamer=harness.Clock()),
        "with a streamer that uses the GPU": lambda count: generate(count, streamer=Counting(model.device)),
        "with your own processor": lambda count: generate(count, logits_processor=[lambda _, scores: scores]),
        "Decoder": steps,
    }


def timed(run: Callable[[int], object]) -> tuple[float, float]:
    """A call of two tokens, and each further token, in microseconds."""
    call = statistics.median(harness.seconds(lambda: run(2)) for _ in range(7))
    return call * 1e6, (harness.seconds(lambda: run(2 + GENERATED)) - call) * 1e6 / GENERATED


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b")
    options, rows = parser.parse_args(), []
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    for case, run in cases(model).items():
        row: dict[str, Any] = {"case": case}
        times: dict[str, list[tuple[float, float]]] = {"": [], "unchecked_": []}
        for way in [*times] * (ROUNDS + 1):
            with (
                mock.patch.object(Watch, "changed", lambda *_, **__: False)
                if way
                else contextlib.nullcontext()
            ):
                times[way].append(timed(run))
        for way, found in times.items():
            call_us, token_us = map(statistics.median, zip(*found[1:], strict=True))
            row |= {f"{way}call_us": round(call_us), f"{way}token_us": round(token_us, 1)}
        rows.append(harness.shown(row))
    look_us = min(timeit.repeat(vars(model)["generate"].runners.own.is_stale, number=100)) * 1e4
    harness.write(
        harness.shown({"model": options.model, "one_look_us": round(look_us), "cases": rows}), options.output
    )


if __name__ == "__main__":
    main()
