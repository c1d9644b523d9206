"""What each way of choosing tokens adds to a greedy `generate`: python -m bench.sampling --output FILE."""

import statistics
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness

PROMPT, GENERATED, ROUNDS = 896, 256, 3
_QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k 20, top-p 0.95": _QWEN,
    "the same with a repetition penalty": _QWEN | {"repetition_penalty": 1.1},
    "temperature alone": {"do_sample": True, "top_k": 0},
    "top-p 0.95 alone": _QWEN | {"top_k": 0},
    "greedy, on the host": {"return_dict_in_generate": True, "output_logits": True},
    "top-k 20, top-p 0.95, on the host": _QWEN | {"return_dict_in_generate": True, "output_logits": True},
}


def us_per_token(model: Any, ids: torch.Tensor, options: dict[str, Any]) -> float:
    """From the second new token on, which leaves out the prefill and the capture."""
    clock = harness.Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=GENERATED + 1,
        eos_token_id=None,
        streamer=clock,
        **options,
    )
    return (clock.times[-1] - clock.times[2]) * 1e6 / (GENERATED - 1)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-0.8b")
    options, rows = parser.parse_args(), []
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    for batch in (1, 8):
        ids = torch.randint(model.config.vocab_size, (batch, PROMPT), device=model.device)
        rounds = [{way: us_per_token(model, ids, each) for way, each in WAYS.items()} for _ in range(ROUNDS)]
        us = {way: statistics.median(each[way] for each in rounds) for way in WAYS}
        for way in WAYS:
            rows.append(
                harness.shown(
                    {
                        "batch": batch,
                        "way": way,
                        "us": round(us[way], 1),
                        "over_greedy": round(us[way] / us["greedy"] - 1, 4),
                    }
                )
            )
    harness.write({"model": options.model, "ways": rows}, options.output)


if __name__ == "__main__":
    main()
