"""`specialized-decode serve`."""

from typing import Annotated

import typer

from ..errors import InputError, UnsupportedError
from .loading import load_for_text
from .options import Draft, Model, PackWeights, PlanFile, RandomWeights, TrustRemoteCode, parse_draft
from .terminal import say

_KEY = "SPECIALIZED_DECODE_API_KEY"


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar=_KEY, help="What clients must send.")] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve anyone who can reach the address.")
    ] = False,
    served_model_name: Annotated[str | None, typer.Option(help="By default, MODEL.")] = None,
    max_sequences: Annotated[int | None, typer.Option(min=1, help="That run at once. By default 64.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=2, help="That they hold. By default, what half of the free memory does.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Sequences that may wait.")] = 256,
    prefix_cache_gb: Annotated[
        float | None, typer.Option(min=0, max=1e6, help="0 turns it off. By default, a quarter of the rest.")
    ] = None,
    stall_timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds until a client that does not read is dropped.")
    ] = 30,
    draft: Draft = "auto",
    plan: PlanFile = None,
    pack_weights: PackWeights = False,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve OpenAI's chat and completions API on one GPU."""
    drafter = parse_draft(draft, None)
    if api_key is not None and (no_api_key or not (api_key.isascii() and api_key.split() == [api_key])):
        raise InputError("the API key must be one word of ASCII, and cannot go with --no-api-key")
    if prefix_cache_gb != prefix_cache_gb:
        raise InputError("--prefix-cache-gb must be a number")
    try:
        from ..server import guard, listening

        listener = listening.bind(host, port, stall_timeout)
        if not (api_key or no_api_key or guard.is_loopback(listener.getsockname()[0])):
            raise InputError(
                f"other machines can reach {host or 'that address'}: set {_KEY}, or pass --no-api-key"
            )

        from ..server.app import build_app
        from ..server.served import Served, Sizes
        from ..server.warm_up import warm_up
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"serve needs {error.name}; install specialized-decode[serve]") from None

    loaded = load_for_text(model, drafter, None, plan, random_weights, trust_remote_code)
    if loaded.tokenizer is None:
        raise InputError(f"{model} has no tokenizer")
    sizes = Sizes(
        max_sequences, max_tokens, None if prefix_cache_gb is None else round(1e9 * prefix_cache_gb)
    )
    options = {"plan": loaded.plan, "draft": loaded.draft, "pack_weights": pack_weights}
    served = Served(served_model_name or model, loaded.host, loaded.tokenizer, sizes, **options)
    try:
        say("Warming up.")
        warm_up(served)
        app = build_app(served, guard.Access(api_key, takes_any_host=no_api_key), max_queue)
        room = f"{served.max_sequences} sequences, a context of {served.context:,} tokens"
        ready = f"Serving {served.name} at {listening.url_of(listener)}/v1 ({room})"
        listening.run(app, listener, lambda: say(ready))
    finally:
        served.scheduler.close(cancel=True)
