"""`specialized-decode generate`."""

import json
import os
import sys
from typing import Annotated, Any

import typer

from .. import limits
from .._files import read_at_most
from ..errors import InputError, first_line
from .options import (
    Draft,
    DraftTokens,
    Json,
    Model,
    PackWeights,
    PlanFile,
    RandomWeights,
    TrustRemoteCode,
    parse_draft,
)
from .streaming import Arrivals
from .terminal import say

_DEFAULT_PROMPT = "Explain what a GPU is."


class _Numbers:
    """Stands in for the tokenizer of a model that has none."""

    def decode(self, tokens: list[int], **_: Any) -> str:
        return "".join(f"{token} " for token in tokens)


def _piped() -> bytes:
    """What a pipe or a file on standard input holds, without its last line break."""
    if sys.stdin is None or sys.stdin.isatty():
        return b""
    try:
        content = read_at_most(sys.stdin.buffer, limits.SEQUENCE_TEXT.most)
    except OSError:  # nohup leaves it open for writing only
        return b""
    if content is None:
        raise limits.SEQUENCE_TEXT.error("the prompt")
    return content.removesuffix(b"\r\n" if content.endswith(b"\r\n") else b"\n")


def _read_prompt(given: str | None) -> str:
    """The prompt of the option, or else of standard input, or else the default."""
    content = (_piped() or _DEFAULT_PROMPT.encode()) if given is None else os.fsencode(given)
    limits.SEQUENCE_TEXT.check(len(content), "the prompt")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("the prompt is not valid UTF-8") from None


def _encode(prompt: str, tokenizer: Any, raw: bool, vocabulary: int) -> list[int]:
    if tokenizer is None:
        return [byte % vocabulary for byte in prompt.encode()]
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt)["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    try:
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    except Exception as error:  # a template is the checkpoint's own code
        raise InputError(f"the chat template fails ({first_line(error)}); --raw leaves it out") from error


def _within_positions(new_tokens: int, prompt_tokens: int, positions: int | None) -> int:
    """The new tokens for which a model's table of positions has room. The last one needs none."""
    if positions is None:
        return new_tokens
    if prompt_tokens > positions:
        raise InputError(f"the prompt has {prompt_tokens} tokens, and the model has {positions} positions")
    if (room := positions - prompt_tokens + 1) < new_tokens:
        say(f"warning: the model has {positions} positions, which leaves room for {room} new tokens")
    return min(new_tokens, room)


def _figures(arrivals: Arrivals, tokens: int, call: dict[str, Any]) -> dict[str, float | None]:
    accepted, rounds = call["accepted"] or 0, call["rounds"]
    return {
        "first_token_seconds": arrivals.first_token_seconds,
        "tokens_per_second": arrivals.tokens_per_second(tokens, accepted),
        "tokens_per_round": 1 + accepted / rounds if rounds else None,
    }


def _timing(tokens: int, figures: dict[str, float | None]) -> str:
    forms = {
        "first_token_seconds": "the first after {:.2f} s",
        "tokens_per_second": "then {:.1f} tokens/s",
        "tokens_per_round": "{:.2f} tokens a round",
    }
    known = (forms[key].format(value) for key, value in figures.items() if value is not None)
    return f"{tokens} new tokens: {', '.join(known)}"


def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Option(help="The text to answer or continue. By default, what is piped in.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    draft: Draft = "auto",
    draft_tokens: DraftTokens = None,
    plan: PlanFile = None,
    pack_weights: PackWeights = False,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Generate text greedily, then give the speed and what ran."""
    limits.SEQUENCE_TOKENS.check(max_new_tokens, "--max-new-tokens")
    drafter, text = parse_draft(draft, draft_tokens), _read_prompt(prompt)

    import torch
    from transformers import GenerationConfig

    from ..api.accelerate import accelerate
    from ..api.report import report
    from ..planner.step_planning import named_plan
    from ..tools import loading
    from ..tools.draft_choice import choose_draft

    given, choice = named_plan(plan), None
    if drafter and (drafter != "auto" or draft_tokens):
        config = loading.load_config(model, trust_remote_code=trust_remote_code)
        choice = choose_draft(drafter, draft_tokens, config, random_weights=random_weights)
    host = loading.load_model(
        model, loading.default_device(), random_weights=random_weights, trust_remote_code=trust_remote_code
    )
    tokenizer = loading.load_tokenizer(model, trust_remote_code=trust_remote_code)
    if tokenizer is None:
        if not random_weights:
            raise InputError(f"{model} has no tokenizer")
        say("There is no tokenizer: the prompt's bytes are its tokens, and the output is token numbers.")
    if not (prompt_ids := _encode(text, tokenizer, raw, host.get_input_embeddings().num_embeddings)):
        raise InputError("the prompt is empty")
    limits.SEQUENCE_TOKENS.check(len(prompt_ids), "the prompt")
    max_new_tokens = _within_positions(max_new_tokens, len(prompt_ids), loading.position_count(host.config))
    ids, decoder = torch.tensor([prompt_ids], device=host.device), tokenizer or _Numbers()

    # Of the checkpoint's defaults, only its special tokens apply.
    special = {
        name: getattr(host.generation_config, name)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    host.generation_config = GenerationConfig(**special)
    unnamed = None if random_weights else drafter  # a checkpoint's head is of no use to random weights
    option: Any = choice.option(host) if choice else unnamed
    accelerate(host, given, draft=option, pack_weights=pack_weights)
    always = {"num_assistant_tokens": draft_tokens, "num_assistant_tokens_schedule": "constant"}
    arrivals = Arrivals(None if as_json else decoder)
    output = host.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        streamer=arrivals.streamer,
        **always if draft_tokens else {},
    )

    tokens, ran = output[0, len(prompt_ids) :].tolist(), report(host)
    figures = _figures(arrivals, len(tokens), ran.to_dict()["calls"][-1])
    if as_json:
        result = {
            "text": decoder.decode(tokens, skip_special_tokens=True),
            "tokens": tokens,
            "prompt_tokens": len(prompt_ids),
            **figures,
            "report": ran.to_dict(),
        }
        print(json.dumps(result))
    else:
        say("", _timing(len(tokens), figures), *str(ran).split("\n"))
