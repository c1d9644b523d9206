"""Runs requests of every size before the server listens."""

from ..engine import scoring
from ..engine.prefill import MAX_PREFILL
from ..sampling_params import SamplingParams
from .served import Served

# Prompts that show every size of prefill that is captured, largest first. A hybrid's pauses 8 before its end.
_WARM_LENGTHS = (2 * MAX_PREFILL.tokens + 8, *range(2048 + 8, 128, -128), 71, 64, 32)
_WARM_TURNS = (1024 + 8, 384 + 8, 256, 128, 96, 64, 32, 16)  # the same after a long context that is cached


def warm_up(served: Served) -> None:
    """Compiles, plans and captures what requests will need, so that none of them waits for it."""
    served.tokenizer("")  # which settles its truncation, before threads share it
    if served.model.device.type != "cuda":
        return
    each = max(1, min(2048 // served.max_sequences, served.context // 2))
    most = served.max_sequences.bit_length() + 1
    # The batch halves every few steps.
    falling = [([index] * each, 6 * (most - index.bit_length())) for index in range(served.max_sequences)]
    for temperature in (1.0, 0.0):
        _run(served, falling, temperature)
        served.scheduler.reset_prefix_cache()
    for length in _WARM_LENGTHS:
        for _ in range(2):
            _run(served, [([0] * length, 1)])
            served.scheduler.reset_prefix_cache()
    for index, length in enumerate((8, *_WARM_TURNS * 2)):
        _run(served, [([0] * 2048 + [1 + index] * length, 1)])
    served.scheduler.reset_prefix_cache()
    [*served.scorer.probabilities([scoring.Request([0], [[0]], [0])])]


def _run(served: Served, requests: list[tuple[list[int], int]], temperature: float = 0) -> None:
    """Each is a prompt and a count of new tokens. They start together."""
    with served.scheduler._runner.lock:
        handles = [
            served.scheduler.submit(
                [token % served.scorer.vocabulary for token in prompt],
                SamplingParams(count, temperature, stop_token_ids=(), seed=0),
            )
            for prompt, count in requests
            if len(prompt) + count <= served.context
        ]
    for each in handles:
        each.result()
