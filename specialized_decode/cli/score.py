"""`specialized-decode score`."""

import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from ..errors import InputError
from .options import Model, RandomWeights, TrustRemoteCode, say


def _read(file: str) -> bytes:
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as stream:
            return stream.read()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def score(
    model: Model,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Requests in JSON or JSON Lines; - is standard input.")],
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON array instead of a line for each request.")] = False,
) -> int:
    """Score items against queries. A request has query, items, label_token_ids and, if you like, apply_softmax."""
    content = _read(file)

    from ..hosts import loading, requests
    from ..hosts.scoring import Scorer

    entries = requests.entries(content, file)
    host = loading.load_model(model, loading.default_device(), random_weights=random_weights, trust_remote_code=trust_remote_code)
    scorer, tokenizer = Scorer(host), loading.load_tokenizer(model, trust_remote_code=trust_remote_code)
    good, results = {}, list[dict[str, Any]]()
    for index, (place, entry) in enumerate(entries):
        try:
            good[index] = requests.request_of(entry, tokenizer, scorer.vocabulary, scorer.scored)
        except InputError as error:
            say(f"error: {place}: {error}")

    console, failed = Console(stderr=True), len(entries) - len(good)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Scoring", total=len(good))
        for index, scores in zip(good, scorer.probabilities([*good.values()]), strict=True):
            if not scores.isfinite().all():
                say(f"error: {entries[index][0]}: the model gives scores that are not finite")
                failed += 1
            elif as_json:
                results.append({"index": index, "scores": scores.tolist()})
            else:
                print(json.dumps({"index": index, "scores": scores.tolist()}), flush=True)
            bar.advance(task)
    if as_json:
        print(json.dumps(results))
    say(f"Scored {len(entries) - failed} of {len(entries)} requests.")
    return int(failed > 0)
