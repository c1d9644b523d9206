"""`score` and `loglikelihood`: many items against a query that is computed once."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, KernelError, UnsupportedError, first_line, warn
from ..models.families import unwrapped
from ..runtime import scoring
from ..runtime.engine import Engine, Planning
from ..runtime.passes import PIECE
from ..runtime.scoring import Request
from .arguments import Integers, as_list, checked_token_lists, checked_tokens
from .decoder import ON_CPU, UNDER_AUTOCAST, first_of
from .planning import NoPlanning
from .transformers import generate_of

_QUERIES = 8  # that hold a slot at once
_QUERY_TOKENS = 2 * PIECE.tokens  # that hold pages at once, unless one query has more


class Scorer:
    """Uses an accelerated model's engine, with its graphs, or else one of its own, which leaves nothing behind in the model.

    Without `planning` it is meant for one call, and captures nothing.
    """

    def __init__(self, model: Any, planning: Planning | None = None) -> None:
        if not isinstance(model, nn.Module) or not callable(getattr(model, "generate", None)):
            raise InputError(f"model must be a causal transformers model, not {type(model).__name__}")
        self._model, self._planning = unwrapped(model), planning
        if self._model.config.is_encoder_decoder:
            raise InputError(f"model must be a causal transformers model, and {type(model).__name__} has an encoder")
        self.advance: Callable[[int], None] = lambda items: None
        config, embedding = self._model.config.get_text_config(), self._model.get_input_embeddings()
        self.vocabulary = getattr(embedding, "num_embeddings", 0) or config.vocab_size
        self.scored = min(self.vocabulary, getattr(self._model.get_output_embeddings(), "out_features", self.vocabulary))
        # Rotary positions go on for ever, but a table of them ends.
        self._positions = None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)

    def check_length(self, request: Request) -> None:
        longest = len(request.query) + max(map(len, request.items), default=-len(request.query))
        if self._positions is not None and longest > self._positions:
            raise InputError(f"the query and an item have {longest} tokens, and the model has {self._positions} positions")

    def probabilities(self, requests: Sequence[Request]) -> Iterator[Tensor]:
        return self._results(requests, partial(scoring.label_probabilities, advance=self.advance), self._stock_probabilities)

    def loglikelihoods(self, requests: Sequence[Request]) -> Iterator[Tensor]:
        return self._results(requests, scoring.loglikelihoods, self._stock_loglikelihoods)

    def _results(
        self,
        requests: Sequence[Request],
        ours: Callable[[Engine, Sequence[int], Sequence[Request]], list[Tensor]],
        stock: Callable[[Request], Tensor],
    ) -> Iterator[Tensor]:
        for request in requests:
            self.check_length(request)
        generate = generate_of(self._model)
        with generate.idle_engine() if generate else contextlib.nullcontext() as lent:
            engine = lent or self._own_engine
            for group in _groups([each if each.items else each._replace(query=()) for each in requests]):
                results = None
                if engine is not None and (reason := _packing_refusal(engine, group)):
                    self._stay_stock(reason)
                elif engine is not None:
                    try:
                        with engine.session(check=False), engine.sequences.scratch(len(group)) as slots:
                            results = ours(engine, slots, group)
                    except KernelError as error:
                        self._stay_stock(first_line(error))
                        engine = None
                yield from results or map(stock, group)

    @cached_property
    def _own_engine(self) -> Engine | None:
        try:
            engine = Engine(self._model, self._planning or NoPlanning(), brief=self._planning is None)
        except UnsupportedError as error:
            self._stay_stock(error.reasons[0])
            return None
        if not engine.on_gpu and generate_of(self._model) is None:
            warn(ON_CPU)
        return engine

    def _stay_stock(self, reason: str) -> None:
        message, generate = f"each item is scored by a forward pass of its own: {reason}", generate_of(self._model)
        if generate and generate.strict:
            raise UnsupportedError(message)
        (generate.warn_once if generate else warn)(message)

    @torch.no_grad()
    def _stock_logits(self, tokens: Sequence[int], count: int) -> Tensor:
        """After each of the last `count` tokens."""
        options = {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(self._model.forward).parameters else {}
        ids = torch.tensor([tokens], device=self._model.device)
        logits = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options).logits[0, -count:]
        return logits.to(self._model.device, scoring.wide(logits.dtype))

    def _zeros(self, *size: int) -> Tensor:
        return torch.zeros(size, device=self._model.device, dtype=scoring.wide(self._model.dtype))

    def _stock_probabilities(self, request: Request) -> Tensor:
        found, labels = self._zeros(len(request.items), len(request.labels)), list(request.labels)
        for row, item in enumerate(request.items):
            (logits,) = self._stock_logits([*request.query, *item], 1)
            found[row] = logits[labels].softmax(0) if request.apply_softmax else logits.softmax(0)[labels]
            self.advance(1)
        return found

    def _stock_loglikelihoods(self, request: Request) -> Tensor:
        found = self._zeros(len(request.items))
        for row, item in enumerate(request.items):
            if item:
                logits = self._stock_logits([*request.query, *item[:-1]], len(item))
                found[row] = logits.log_softmax(1)[range(len(item)), list(item)].sum()
        return found


def _packing_refusal(engine: Engine, requests: Sequence[Request]) -> str | None:
    """Why items that share a pass might not score as they would alone."""
    model, longest = engine.model, max(len(each.query) + max(map(len, each.items), default=0) for each in requests)
    if model.calls.hooked:
        return first_of(model.calls.reasons)
    if model.calls and torch.is_autocast_enabled(model.embedding.device.type):
        return UNDER_AUTOCAST
    if model.rope is not None and longest > model.rope.fixed_until:
        return f"beyond {model.rope.fixed_until} tokens, its rotary frequencies follow the length"
    return None


def _groups(requests: Sequence[Request]) -> Iterator[list[Request]]:
    group, tokens = list[Request](), 0
    for request in requests:
        if group and (len(group) == _QUERIES or tokens + len(request.query) > _QUERY_TOKENS):
            yield group
            group, tokens = [], 0
        group.append(request)
        tokens += len(request.query)
    if group:
        yield group


def _is_flat(values: list[Any]) -> bool:
    return bool(values) and not getattr(values[0], "ndim", isinstance(values[0], Sequence))


def _requests(query_ids: Any, items_ids: Any, vocabulary: int, item_vocabulary: int) -> tuple[dict[str, Request], bool]:
    """Each by the subscript that names it in an error; and whether the call has a list of them."""
    queries, items = as_list(query_ids, "query_ids"), as_list(items_ids, "items_ids")
    several = bool(queries) and not _is_flat(queries)
    if several and (len(queries) != len(items) or any(_is_flat(as_list(own, "items_ids")) for own in items)):
        raise InputError(
            f"query_ids is a list of queries, so items_ids must hold as many lists of items ({len(queries)}); "
            "for one query, pass flat ids"
        )
    pairs = {f"[{i}]": pair for i, pair in enumerate(zip(queries, items, strict=True))} if several else {"": (queries, items)}
    return {
        at: Request(
            checked_tokens(query, f"query_ids{at}", vocabulary),
            checked_token_lists(own, f"items_ids{at}", item_vocabulary, may_be_empty=True),
        )
        for at, (query, own) in pairs.items()
    }, several


def score(model: nn.Module, query_ids: Any, items_ids: Any, label_token_ids: Integers, apply_softmax: bool = False) -> Any:
    """Each label's probability as the token after query + item: [items, labels], in FP32, on the model's device.

    It is over the whole vocabulary, or with `apply_softmax` over the labels alone. Given a list of queries and a list of items
    for each, it gives a list of results.
    """
    scorer = Scorer(model)
    labels = checked_tokens(label_token_ids, "label_token_ids", scorer.scored)
    requests, several = _requests(query_ids, items_ids, scorer.vocabulary, scorer.vocabulary)
    for at, (query, items, *_) in requests.items():
        if not query and [] in items:
            raise InputError(
                f"query_ids{at} and items_ids{at}[{items.index([])}] are both empty, so no token comes before a label"
            )
    results = [
        *scorer.probabilities([Request(each.query, each.items, labels, bool(apply_softmax)) for each in requests.values()])
    ]
    return results if several else results[0]


def loglikelihood(model: nn.Module, query_ids: Any, items_ids: Any) -> Any:
    """The summed log-probability of each item's tokens after the query: [items]. Like `score`, it takes several requests."""
    scorer = Scorer(model)
    requests, several = _requests(query_ids, items_ids, scorer.vocabulary, scorer.scored)
    for at, request in requests.items():
        if not request.query and any(request.items):
            raise InputError(f"query_ids{at} is empty, so nothing predicts an item's first token; give it the start token")
    results = [*scorer.loglikelihoods([*requests.values()])]
    return results if several else results[0]
