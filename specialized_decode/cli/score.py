"""`specialized-decode score`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from .. import limits
from .._files import read_at_most
from ..errors import InputError, is_out_of_memory
from .options import Model, PlanFile, RandomWeights, TrustRemoteCode
from .terminal import say


def _read(file: str) -> bytes:
    if file == "-" and sys.stdin is None:
        raise InputError("cannot read standard input: it is closed")
    try:
        with open(sys.stdin.fileno() if file == "-" else file, "rb", closefd=file != "-") as stream:
            limits.REQUEST_FILE.check(os.fstat(stream.fileno()).st_size, file)
            content = read_at_most(stream, limits.REQUEST_FILE.most)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if content is None:
        raise limits.REQUEST_FILE.error(file)
    return content


@contextlib.contextmanager
def _while_memory_lasts() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise


def _scored(scorer: Any, requests: list[Any]) -> Iterator[Any]:
    """Scores a group of requests.

    Once memory has run out, the rest go one at a time, and one that still does not fit gives None.
    """
    done = 0
    with _while_memory_lasts():
        for scores in scorer.probabilities(requests):
            yield scores
            done += 1
    for request in requests[done:]:
        scores = None
        with _while_memory_lasts():
            (scores,) = scorer.probabilities([request])
        yield scores


def score(
    model: Model,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Requests in JSON or JSON Lines; - is standard input.")
    ],
    plan: PlanFile = None,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Write one JSON array instead of a line for each request.")
    ] = False,
) -> int:
    """Score items against queries.

    A request has query, items, label_token_ids and, if you like, apply_softmax.
    """
    content = _read(file)

    from ..api.scoring import Scorer
    from ..planner.step_planning import NoPlanning, StepPlanning, named_plan
    from ..tools import loading, request_files

    entries, given = request_files.entries(content, file), named_plan(plan)
    host = loading.load_model(
        model, loading.default_device(), random_weights=random_weights, trust_remote_code=trust_remote_code
    )
    tokenizer = loading.load_tokenizer(model, trust_remote_code=trust_remote_code)
    scorer = Scorer(
        host, StepPlanning(given) if given else NoPlanning()
    )  # planning takes longer than it would save here
    good, results = {}, list[dict[str, Any]]()
    for index, (place, entry) in enumerate(entries):
        try:
            scorer.check_length(
                request := request_files.request_of(entry, tokenizer, scorer.vocabulary, scorer.scored)
            )
            good[index] = request
        except InputError as error:
            say(f"error: {place}: {error}")

    console, failed = Console(stderr=True), len(entries) - len(good)
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("Scoring", total=sum(len(request.items) for request in good.values()))
        scorer.advance = partial(bar.advance, task)
        for index, scores in zip(good, _scored(scorer, [*good.values()]), strict=True):
            if scores is None or not scores.isfinite().all():
                cause = (
                    "there is no memory to score it"
                    if scores is None
                    else "the model gives scores that are not finite"
                )
                say(f"error: {entries[index][0]}: {cause}")
                failed += 1
            elif as_json:
                results.append({"index": index, "scores": scores.tolist()})
            else:
                print(json.dumps({"index": index, "scores": scores.tolist()}), flush=True)
    if as_json:
        print(json.dumps(results))
    say(f"Scored {len(entries) - failed} of {len(entries)} requests.")
    return int(failed > 0)
