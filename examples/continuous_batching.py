"""A small engine with continuous batching: python examples/continuous_batching.py [MODEL].

A request joins the batch as soon as there is room, and leaves it as soon as it ends. No request waits for a
longer one.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import specialized_decode as sd


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    output: list[int] = field(default_factory=list)


def serve(
    decoder: sd.Decoder, requests: Iterable[Request], max_batch: int, stop: int | None
) -> Iterator[Request]:
    """Yields each request when it has ended."""
    waiting, running = deque(requests), dict[int, Request]()
    while waiting or running:
        joining = {
            decoder.open(): waiting.popleft() for _ in range(min(len(waiting), max_batch - len(running)))
        }
        if joining:
            batch, logits = (
                joining,
                decoder.prefill(list(joining), [request.prompt for request in joining.values()]),
            )
            running |= joining
        else:
            batch, logits = (
                dict(running),
                decoder.step(list(running), [request.output[-1] for request in running.values()]),
            )
        for (slot, request), token in zip(batch.items(), logits.argmax(1).tolist(), strict=True):
            request.output.append(token)
            if token == stop or len(request.output) == request.max_new_tokens:
                decoder.close(slot)
                yield running.pop(slot)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    prompts = {"The capital of France is": 4, "def fibonacci(n):": 24, "A GPU is": 16, "One, two, three,": 8}
    requests = [Request(tokenizer(text)["input_ids"], count) for text, count in prompts.items()]
    for request in serve(
        sd.Decoder(model, max_sequences=2), requests, max_batch=2, stop=tokenizer.eos_token_id
    ):
        print(repr(tokenizer.decode(request.prompt + request.output)))


if __name__ == "__main__":
    main(*sys.argv[1:])
