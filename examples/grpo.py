"""GRPO with TRL, whose rollouts take our step: python examples/grpo.py [MODEL] [STEPS].

The model learns to answer sums with the number alone. There is no second copy of it in a serving engine, and
nothing to sync.
"""

import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import specialized_decode as sd


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    texts = (completion[0]["content"] for completion in completions)
    return [(right in text) - len(text) / 100 for text, right in zip(texts, answer, strict=True)]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "20") -> GRPOTrainer:
    sums = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a in range(10)
        for b in range(10)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=int(steps),
            learning_rate=1e-4,
            max_completion_length=16,
            bf16=torch.cuda.is_available(),
            save_strategy="no",
        )
        lora = LoraConfig(r=16, target_modules="all-linear")
        trainer = GRPOTrainer(model, reward, config, Dataset.from_list(sums), peft_config=lora)
        sd.accelerate(trainer.model)  # the one line
        trainer.train()
    print(sd.report(trainer.model))
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
