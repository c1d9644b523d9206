"""`specialized-decode chat`."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from .. import limits
from ..errors import InputError
from . import options
from .loading import load_for_text
from .terminal import say


def _lines() -> Iterator[str]:
    """What the user types, or each line that is piped in."""
    if sys.stdin is None:
        return
    if is_typed := sys.stdin.isatty():
        say("/clear starts again, Ctrl-C stops a reply, and Ctrl-D ends.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline(limits.SEQUENCE_TEXT.most + 1)):
            return
        if text := options.as_text(line, "the message").strip():
            yield text


def _reply(request: Any, text: Any, parser: Any, stop_tokens: list[int]) -> dict[str, str]:
    """Prints it as it comes, with the reasoning on standard error. Ctrl-C ends it."""
    message = {"role": "assistant", "content": ""}

    def show(pieces: Iterator[Any]) -> None:
        for field, piece in pieces:
            if field == "content" and not message[field] and "reasoning_content" in message:
                say("", "")
            message[field] = message.get(field, "") + piece
            print(piece, end="") if field == "content" else say(*piece.split("\n"), end="")

    with contextlib.suppress(KeyboardInterrupt):
        for token in request:
            show(parser.add("" if token in stop_tokens else text.add(token)))
    request.cancel()
    show(parser.add(text.end()))
    show(parser.end(is_whole=True))
    print()
    return message


def chat(
    model: options.Model,
    system: options.System = None,
    thinking: options.Thinking = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each reply. By default, as many as the context holds.")
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    seed: options.Seed = None,
    draft: options.Draft = "auto",
    plan: options.PlanFile = None,
    pack_weights: options.PackWeights = False,
    random_weights: options.RandomWeights = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Talk to a model, with its own sampling defaults. Each line is a message."""
    sampling = options.parse_sampling(
        temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, seed
    )
    opening, drafter = options.opening_messages(system), options.parse_draft(draft, None)

    from ..api.scheduler import Scheduler
    from ..sampling_params import SamplingParams
    from ..text import defaults
    from ..text.detokenizer import Detokenizer
    from ..text.replies import ReplyFormat, ReplyParser
    from ..text.templates import ChatTemplate, thinking_options

    host, tokenizer, given, option = load_for_text(
        model, drafter, None, plan, random_weights, trust_remote_code
    )
    if tokenizer is None:
        raise InputError(f"{model} has no tokenizer")
    template, context = ChatTemplate(tokenizer), defaults.context_length(host)
    switches, form = thinking_options(template, thinking), ReplyFormat.of(template).without_calls()
    stop_tokens = defaults.stop_tokens(host, tokenizer)
    own = defaults.sampling_defaults(host)
    if own.get("temperature") == 0 and sampling.keys() & {"top_k", "top_p", "min_p"}:
        del own["temperature"]
    params = SamplingParams(**own | sampling, stop_token_ids=stop_tokens)
    messages = [*opening]
    with Scheduler(host, prefix_cache=True, plan=given, draft=option, pack_weights=pack_weights) as scheduler:
        for line in _lines():
            if line == "/clear":
                messages = [*opening]
                continue
            prompt = template.encode([*messages, asked := {"role": "user", "content": line}], None, switches)
            if (room := context - len(prompt)) < 1:
                full = f"the conversation has {len(prompt)} tokens, and the model's context is {context}"
                if not sys.stdin.isatty():
                    raise InputError(full)
                say(f"error: {full}; /clear starts again")
                continue
            count, began = min(room, max_new_tokens or room), time.perf_counter()
            request = scheduler.submit(prompt, dataclasses.replace(params, max_new_tokens=count))
            parser = ReplyParser(form, tokenizer, prompt, None)
            text = Detokenizer(tokenizer, special=form.has_markers)
            messages += [asked, _reply(request, text, parser, stop_tokens)]
            result, seconds = request.result(), time.perf_counter() - began
            cut = ", cut short" if result.finish_reason != "stop" else ""
            cached = f"{result.cached_tokens} of the prompt's {len(prompt)} were cached"
            say(f"{len(result.token_ids)} new tokens in {seconds:.2f} s{cut}; {cached}")
