"""`specialized-decode bench --draft`."""

from typing import Any

from .. import limits
from ..errors import UnsupportedError
from .options import new_table, show


def measure_rounds(
    model: str,
    draft: str,
    depth: int | None,
    sequences: list[int],
    context: int,
    plan: Any,
    *,
    pack_weights: bool,
    weight_format: str | None,
    trust_remote_code: bool,
) -> dict[str, Any]:
    from ..engine.steps import width_for
    from ..planner.making import checked_counts
    from ..tools import loading, round_benchmark
    from ..tools.draft_choice import choose_draft

    batches, width = checked_counts(sequences, "--tokens"), width_for((depth or 1) + 1)
    checked_counts((batch * width for batch in batches), f"--tokens times the {width} rows of a round")
    limits.TOTAL_TOKENS.check(max(batches) * context, "--tokens times --context")
    config = loading.load_known_config(model, trust_remote_code=trust_remote_code)
    choice = choose_draft(draft, depth, config, random_weights=True, weight_format=weight_format)
    if (device := loading.default_device()).type != "cuda":
        raise UnsupportedError("bench measures on a GPU, and torch finds none; `roofline` needs none")
    host = loading.random_model(
        config, device, weight_format=weight_format, trust_remote_code=trust_remote_code
    )
    measured = round_benchmark.run(
        host, choice, batches, context, plan, every_depth=depth is None, pack_weights=pack_weights
    )
    return {"title": f"{model}, drafting with {choice.name}", **measured}


def show_rounds(result: dict[str, Any]) -> None:
    print(f"{result['title']} on {result['environment']['gpu']}, context {result['context']}\n")
    heads = ("Batch", "Drafts", "Plain us", "Round us", "Plain steps", "Breaks even at", "Best gain")
    table = new_table(figures=heads)
    for row in result["rows"]:
        even = row["break_even_tokens"]
        table.add_row(
            str(row["tokens"]),
            str(row["draft_tokens"]),
            f"{row['plain_us']:.1f} +-{row['plain_spread_us']:.1f}",
            f"{row['us']:.1f} +-{row['spread_us']:.1f}",
            f"{row['plain_steps']:.2f}",
            "never" if even is None else f"{even:.2f} tokens a round",
            f"{row['best_speedup']:.2f}",
        )
    show(table)
