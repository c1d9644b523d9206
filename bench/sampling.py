"""What each way of choosing tokens adds to a greedy `generate`: python -m bench.sampling --output FILE."""

import statistics
from typing import Any

import tokenizers
import torch
import transformers

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness

PROMPT, GENERATED, ROUNDS = 896, 256, 3
_QWEN = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


class _Never:
    """A criterion as people write them: it reads the last token back."""

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> bool:
        return int(input_ids[0, -1]) < 0


def _tokenizer(vocabulary: int) -> Any:
    words = {f"w{token}.": token for token in range(vocabulary - 1)} | {"abcdef": vocabulary - 1}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0."))
    )


def ways(vocabulary: int) -> dict[str, dict[str, Any]]:
    """transformers prepares the criterion of `stop_strings` in each call, which is not what is timed here."""
    strings = transformers.StopStringCriteria(_tokenizer(vocabulary), [" w7. w7. w8."])
    marks = {"presence_penalty": 1.5, "suppress_tokens": [*range(100)], "sequence_bias": [[[200], 2.0]]}
    return {
        "greedy": {},
        "greedy, with your own streamer": {"streamer": harness.Clock()},
        "top-p 0.95 alone": _QWEN | {"top_k": 0},
        "temperature alone": {"do_sample": True, "top_k": 0},
        "top-k 20, top-p 0.95": _QWEN,
        "the same with a repetition penalty": _QWEN | {"repetition_penalty": 1.1},
        "the same with a presence penalty, bans and a bias": _QWEN | marks,
        "the same with your own criterion": _QWEN | {"stopping_criteria": [_Never()]},
        "the same with stop strings": _QWEN | {"stopping_criteria": [strings]},
        "the same with your own processor": _QWEN | {"logits_processor": [lambda _, scores: scores + 1]},
        "the same with output_scores": _QWEN | {"return_dict_in_generate": True, "output_scores": True},
    }


def us_per_token(model: Any, ids: torch.Tensor, options: dict[str, Any]) -> float:
    """The difference between a long call and a short one, which leaves out the prefill.

    Each is the better of two, since another way may have left pools of another size, and so no graph.
    """

    def seconds(count: int) -> float:
        inputs = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "eos_token_id": None}
        return harness.seconds(lambda: model.generate(ids, **inputs, **options))

    long, short = (min(seconds(count), seconds(count)) for count in (2 + GENERATED, 2))
    return (long - short) * 1e6 / GENERATED


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-0.8b")
    options, rows = parser.parse_args(), []
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    cases = ways(model.config.vocab_size)
    for batch in (1, 8):
        ids = torch.randint(model.config.vocab_size, (batch, PROMPT), device=model.device)
        rounds = [{way: us_per_token(model, ids, each) for way, each in cases.items()} for _ in range(ROUNDS)]
        us = {way: statistics.median(each[way] for each in rounds) for way in cases}
        for way in cases:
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
