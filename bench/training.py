"""A step of TRL's GRPOTrainer without and with us, and rollouts from FP32 weights against BF16 ones:
python -m bench.training --output FILE.
"""

import gc
import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

import datasets
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness

PROMPTS, GENERATIONS, PROMPT, COMPLETION, STEPS = 2, 8, 64, 64, 4
ROLLOUT, ROUNDS = 256, 3


class _Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """The first step makes the optimizer's state, plans and compiles, so it is left out."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        if not self.ends:
            torch.cuda.reset_peak_memory_stats()
        self.ends.append(time.perf_counter())


def _tokenizer(size: int) -> Any:
    words = Tokenizer(models.WordLevel({str(index): index for index in range(size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def training_step(name: str, dtype: torch.dtype, *, accelerated: bool) -> dict[str, Any]:
    """In the trainer's default configuration: BF16 autocast, gradient checkpointing and AdamW."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    model, steps = load_model(name, harness.gpu(), random_weights=True).to(dtype), _Steps()
    prompts = torch.randint(2, 1000, (PROMPTS * STEPS, PROMPT)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=PROMPTS * GENERATIONS,
            num_generations=GENERATIONS,
            max_completion_length=COMPLETION,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = trl.GRPOTrainer(
            sd.accelerate(model) if accelerated else model,
            lambda completions, **_: [float(len(each)) for each in completions],
            config,
            datasets.Dataset.from_dict({"prompt": [" ".join(map(str, each)) for each in prompts]}),
            processing_class=_tokenizer(model.config.vocab_size),
            callbacks=[steps],
        )
        trainer.train()
    paths = {call["path"] for call in sd.report(model).to_dict()["calls"]}
    assert paths == ({"planned"} if accelerated else set()), paths
    return {
        "weights": str(dtype).removeprefix("torch."),
        "accelerated": accelerated,
        "seconds": round(statistics.median(end - start for start, end in pairwise(steps.ends)), 3),
        "peak_mb": round((torch.cuda.max_memory_allocated() - before) / 1e6),
        "weights_mb": round(sum(each.nbytes for each in model.parameters()) / 1e6),
    }


def rollout_ms(name: str, dtype: torch.dtype) -> float:
    """A whole call at batch 1, under autocast."""
    model = load_model(name, harness.gpu(), random_weights=True).to(dtype)
    ids = torch.ones(1, PROMPT, dtype=torch.long, device=model.device)
    options = {"attention_mask": ids, "max_new_tokens": ROLLOUT, "eos_token_id": None}
    with torch.autocast("cuda", torch.bfloat16):
        sd.accelerate(model, strict=True)
        times = [harness.seconds(lambda: model.generate(ids, **options)) for _ in range(2 + ROUNDS)]
    return round(1e3 * statistics.median(times[2:]), 1)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--trained", default="qwen3.5-0.8b", metavar="PRESET")
    parser.add_argument("--decoded", nargs="*", default=["qwen3.5-0.8b", "qwen3.5-4b"], metavar="PRESET")
    options, dtypes = parser.parse_args(), {"float32_ms": torch.float32, "bfloat16_ms": torch.bfloat16}
    rollouts = [
        harness.shown({"model": name} | {key: rollout_ms(name, dtype) for key, dtype in dtypes.items()})
        for name in options.decoded
    ]
    steps = [
        harness.shown(training_step(options.trained, torch.float32, accelerated=each))
        for each in (False, True)
    ]
    harness.write({"trained": options.trained, "rollouts": rollouts, "steps": steps}, options.output)


if __name__ == "__main__":
    main()
