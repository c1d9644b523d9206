"""`specialized-decode generate`."""

import json
import os
import sys
from typing import Annotated, Any

import typer

from .. import limits
from .._files import read_at_most
from ..errors import InputError
from . import options
from .loading import load_for_text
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


def _read_prompt(given: str | None) -> str | None:
    """The prompt of the option, or else of standard input, if that holds any."""
    content = _piped() if given is None else os.fsencode(given)
    return None if given is None and not content else options.as_text(content, "the prompt")


def _encode(
    messages: list[dict[str, str]], thinking: bool | None, tokenizer: Any, raw: bool, vocabulary: int
) -> list[int]:
    """The last message is the prompt."""
    from ..text.templates import ChatTemplate, thinking_options

    if raw or not getattr(tokenizer, "chat_template", None):
        if len(messages) > 1 or thinking is not None:
            raise InputError("--system and --thinking need the model's chat template")
        text = messages[-1]["content"]
        return (
            [byte % vocabulary for byte in text.encode()]
            if tokenizer is None
            else tokenizer(text)["input_ids"]
        )
    switches = thinking_options(template := ChatTemplate(tokenizer), thinking)
    try:
        return template.encode(messages, None, switches)
    except InputError as error:
        raise InputError(f"{error}; --raw leaves it out") from error


def _settings(sampling: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`. It samples if an option asks for a draw, and filters only as asked."""
    draws = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}
    penalties = {name: value for name, value in sampling.items() if name.endswith("penalty")}
    if not sampling.keys() & draws.keys() or sampling.get("temperature") == 0:
        return penalties
    return (
        {name: sampling.get(name, value) for name, value in draws.items()} | penalties | {"do_sample": True}
    )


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
    model: options.Model,
    prompt: Annotated[
        str | None,
        typer.Option(
            help="The text to answer or continue. By default, what is piped in, or else an example."
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    system: options.System = None,
    thinking: options.Thinking = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    seed: options.Seed = None,
    draft: options.Draft = "auto",
    draft_tokens: options.DraftTokens = None,
    plan: options.PlanFile = None,
    pack_weights: options.PackWeights = False,
    random_weights: options.RandomWeights = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Generate text, greedily by default, then give the speed and what ran."""
    limits.SEQUENCE_TOKENS.check(max_new_tokens, "--max-new-tokens")
    sampling = options.parse_sampling(
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, seed
    )
    drafter = options.parse_draft(draft, draft_tokens)
    opening, prompt = options.opening_messages(system), _read_prompt(prompt)

    import torch
    from transformers import GenerationConfig

    from ..api.accelerate import accelerate
    from ..api.report import report
    from ..text.defaults import stop_tokens
    from ..tools import loading

    host, tokenizer, given, option = load_for_text(
        model, drafter, draft_tokens, plan, random_weights, trust_remote_code
    )
    if tokenizer is None:
        if not random_weights:
            raise InputError(f"{model} has no tokenizer")
        say("There is no tokenizer: the prompt's bytes are its tokens, and the output is token numbers.")
    messages = [*opening, {"role": "user", "content": _DEFAULT_PROMPT if prompt is None else prompt}]
    vocabulary = host.get_input_embeddings().num_embeddings
    if not (prompt_ids := _encode(messages, thinking, tokenizer, raw, vocabulary)):
        raise InputError("the prompt is empty")
    limits.SEQUENCE_TOKENS.check(len(prompt_ids), "the prompt")
    max_new_tokens = _within_positions(max_new_tokens, len(prompt_ids), loading.position_count(host.config))
    ids, decoder = torch.tensor([prompt_ids], device=host.device), tokenizer or _Numbers()

    # Of the checkpoint's defaults, only its special tokens apply.
    special = {
        name: getattr(host.generation_config, name)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    if not raw and getattr(tokenizer, "chat_template", None):
        special["eos_token_id"] = stop_tokens(host, tokenizer) or None
    host.generation_config = GenerationConfig(**special)
    accelerate(host, given, draft=option, pack_weights=pack_weights)
    if prompt is None:
        say(f'warning: no prompt was given, so it is "{_DEFAULT_PROMPT}"')
    always = {"num_assistant_tokens": draft_tokens, "num_assistant_tokens_schedule": "constant"}
    arrivals = Arrivals(None if as_json else decoder)
    torch.seed() if seed is None else torch.manual_seed(seed)
    output = host.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        streamer=arrivals.streamer,
        **_settings(sampling),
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
