"""`score` and `loglikelihood`: many items against a query that is computed once."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import limits
from ..engine import scoring
from ..engine.model_runner import ModelRunner
from ..engine.prefill import MAX_PREFILL
from ..engine.reasons import ON_CPU, UNDER_AUTOCAST, first_of
from ..engine.scoring import Request
from ..engine.tactic_table import Planning
from ..errors import InputError, KernelError, UnsupportedError, first_line, unsupported_reason, warn
from ..integrations.padding import PaddingCheck
from ..integrations.token_ids import (
    Integers,
    checked_tokens,
    is_flat,
    members,
    read_items,
    read_rows,
    rereadable,
)
from ..integrations.transformers.generate import generate_of
from ..models.autocast import as_its_forward, is_fp32_under_bf16_autocast
from ..models.families import layers_of_wrapping, unwrapped
from ..models.proof.judge import check_torch_modes
from ..models.proof.outer import check_outer
from ..operands import upload
from ..planner.step_planning import NoPlanning
from ..tools.loading import position_count

_QUERIES = 8  # that hold a slot at once
_QUERY_TOKENS = 2 * MAX_PREFILL.tokens  # that hold pages at once, unless one query has more


class TokenScores(NamedTuple):
    logprobs: Tensor
    is_greedy: Tensor  # whether greedy decoding would have chosen the token


class Scorer:
    """Uses an accelerated model's runner, with its graphs, or else one of its own, which leaves nothing
    behind in the model.

    Without `planning` it is meant for one call, and captures nothing.
    """

    def __init__(self, model: Any, planning: Planning | None = None) -> None:
        self._model, self._planning = unwrapped(model), planning
        if not issubclass(type(self._model), nn.Module) or not callable(
            getattr(self._model, "generate", None)
        ):
            raise InputError(f"model must be a causal transformers model, not {type(model).__name__}")
        if self._model.config.is_encoder_decoder:
            raise InputError(
                f"model must be a causal transformers model, and {type(model).__name__} has an encoder"
            )
        self._given = model
        self._outer_reason = unsupported_reason(check_outer, model)
        self._forward = (
            self._model if self._outer_reason is None else next(filter(_is_module, layers_of_wrapping(model)))
        )
        self.advance: Callable[[int], None] = lambda items: None
        config, embedding = self._model.config.get_text_config(), self._model.get_input_embeddings()
        self.vocabulary = getattr(embedding, "num_embeddings", 0) or config.vocab_size
        self.scored = min(
            self.vocabulary, getattr(self._model.get_output_embeddings(), "out_features", self.vocabulary)
        )
        self._positions, self.padding = position_count(config), PaddingCheck(self._model)

    def check_length(self, request: Request, unrun: int = 0) -> None:
        """An item's last `unrun` tokens need no position."""
        longest = len(request.query) + max(map(len, request.items), default=-len(request.query))
        if self._positions is not None and longest - unrun > self._positions:
            raise InputError(
                f"the query and an item have {longest} tokens, and the model has {self._positions} positions"
            )

    def probabilities(self, requests: Sequence[Request]) -> Iterator[Tensor]:
        for request in requests:
            self.check_length(request)
        return self._results(
            requests, partial(scoring.label_probabilities, advance=self.advance), self._stock_probabilities
        )

    def token_scores(self, requests: Sequence[Request]) -> Iterator[Tensor]:
        for request in requests:
            self.check_length(request, unrun=1)
        return self._results(requests, scoring.token_scores, self._stock_token_scores)

    def _results(
        self,
        requests: Sequence[Request],
        ours: Callable[[ModelRunner, Sequence[int], Sequence[Request]], list[Tensor]],
        stock: Callable[[Request], Tensor],
    ) -> Iterator[Tensor]:
        generate = generate_of(self._model)
        with as_its_forward(self._given):
            runner = (generate and generate.runner_for_scoring()) or self._own_runner
        for group in _groups([each if each.items else each._replace(query=()) for each in requests]):
            results = None
            if runner is not None and (
                reason := self._outer_reason or unsupported_reason(_check_shareable, runner, group)
            ):
                self._stay_stock(reason)
            elif runner is not None:
                try:
                    with runner.session(check=False), runner.cache.scratch(len(group)) as slots:
                        results = ours(runner, slots, group)
                except (KernelError, UnsupportedError) as error:
                    self._stay_stock(first_line(error))
                    runner = None
            yield from results or map(stock, group)
        if runner and (generate or self._planning):
            runner.shrink()

    @cached_property
    def _own_runner(self) -> ModelRunner | None:
        try:
            runner = ModelRunner(
                self._model,
                self._planning or NoPlanning(),
                brief=self._planning is None,
                autocast=is_fp32_under_bf16_autocast(self._model),
            )
        except UnsupportedError as error:
            self._stay_stock(error.reasons[0])
            return None
        if not runner.on_gpu and generate_of(self._model) is None:
            warn(ON_CPU)
        return runner

    def _stay_stock(self, reason: str) -> None:
        message, generate = (
            f"each item is scored by a forward pass of its own: {reason}",
            generate_of(self._model),
        )
        if generate and generate.options.strict:
            raise UnsupportedError(message)
        (generate.warn_once if generate else warn)(message)

    @torch.no_grad()
    def _stock_logits(self, tokens: Sequence[int], count: int) -> Tensor:
        """After each of the last `count` tokens."""
        options = (
            {"logits_to_keep": count}
            if "logits_to_keep" in inspect.signature(self._model.forward).parameters
            else {}
        )
        ids = torch.tensor([tokens], device=self._model.device)
        logits = self._forward(
            input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options
        ).logits[0, -count:]
        return logits.to(self._model.device, scoring.wide(logits.dtype))

    def _zeros(self, *size: int) -> Tensor:
        return torch.zeros(size, device=self._model.device, dtype=scoring.wide(self._model.dtype))

    def _stock_probabilities(self, request: Request) -> Tensor:
        found, labels = self._zeros(len(request.items), len(request.labels)), list(request.labels)
        for row, item in enumerate(request.items):
            (logits,) = self._stock_logits([*request.query, *item], 1)
            found[row] = scoring.as_asked(logits.log_softmax(0)[labels], request)
            self.advance(1)
        return found

    def _stock_token_scores(self, request: Request) -> Tensor:
        found = [self._zeros(0, 2)]
        for item in filter(None, request.items):
            logs = self._stock_logits([*request.query, *item[:-1]], len(item)).log_softmax(1)
            found.append(scoring.scores_of(logs, *upload([range(len(item)), item], logs.device)))
        return torch.cat(found)


def _is_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def _check_shareable(runner: ModelRunner, requests: Sequence[Request]) -> None:
    """Checks that items which share a prefill score as they would alone."""
    model, longest = (
        runner.model,
        max(len(each.query) + max(map(len, each.items), default=0) for each in requests),
    )
    check_torch_modes()
    if model.calls.sees_batch:
        raise UnsupportedError(first_of(model.calls.reasons))
    if model.calls and torch.is_autocast_enabled(model.embedding.device.type):
        raise UnsupportedError(UNDER_AUTOCAST)
    if model.rope is not None and longest >= model.rope.fixed_until:
        raise UnsupportedError(
            f"at and beyond {model.rope.fixed_until} tokens, its rotary frequencies follow the length"
        )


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


def _pairs(query_ids: Any, items_ids: Any) -> tuple[dict[str, tuple[Any, Any]], bool]:
    """Each query and its items, by the subscript that names them in an error; and whether the call has a list
    of them.
    """
    queries = rereadable(query_ids, "query_ids", limits.SEQUENCE_TOKENS)
    items = members(items_ids, "items_ids", limits.ITEMS)
    if is_flat(queries, "query_ids") or not (listed := members(queries, "query_ids", limits.SEQUENCE_TOKENS)):
        return {"": (queries, items)}, False
    are_items = any(is_flat(own, "items_ids") for own in items if not isinstance(own, Iterator))
    if isinstance(query_ids, Mapping) and len(listed) == 1 and (are_items or len(items) != 1):
        return {"": (listed[0], items)}, False  # a tokenizer makes a batch of one text
    if len(listed) != len(items) or are_items:
        raise InputError(
            f"query_ids is a list of queries, so items_ids must hold as many lists of items ({len(listed)}); "
            "for one query, pass flat ids"
        )
    return {f"[{index}]": pair for index, pair in enumerate(zip(listed, items, strict=True))}, True


def _requests(
    query_ids: Any, items_ids: Any, scorer: Scorer, item_vocabulary: int, labels: int = 1
) -> tuple[dict[str, Request], bool]:
    """As `_pairs`, with the tokens read and checked."""
    pairs, several = _pairs(query_ids, items_ids)
    named_queries = ((f"query_ids{at}", query) for at, (query, _) in pairs.items())
    queries = read_rows(named_queries, scorer.vocabulary, limits.SEQUENCE_TOKENS)
    named_lists = ((f"items_ids{at}", own) for at, (_, own) in pairs.items())
    lists = read_items(named_lists, item_vocabulary, labels)
    for rows in (queries, *lists):
        scorer.padding.check(rows)
    return {
        at: Request(query.tokens, [item.tokens for item in items])
        for at, query, items in zip(pairs, queries, lists, strict=True)
    }, several


def score(
    model: nn.Module, query_ids: Any, items_ids: Any, label_token_ids: Integers, apply_softmax: bool = False
) -> Any:
    """Each label's probability as the token after query + item: [items, labels], in FP32, on the model's
    device.

    It is over the whole vocabulary, or with `apply_softmax` over the labels alone. Given a list of queries
    and a list of items for each, it gives a list of results. Queries and items may be a tokenizer's output,
    whose mask removes the padding.
    """
    scorer = Scorer(model)
    labels = checked_tokens(label_token_ids, "label_token_ids", scorer.scored, limits.LABELS)
    requests, several = _requests(query_ids, items_ids, scorer, scorer.vocabulary, len(labels))
    for at, (query, items, *_) in requests.items():
        if not query and [] in items:
            raise InputError(
                f"query_ids{at} and items_ids{at}[{items.index([])}] are both empty, so no token "
                "comes before a label"
            )
    results = [
        *scorer.probabilities(
            [Request(each.query, each.items, labels, bool(apply_softmax)) for each in requests.values()]
        )
    ]
    return results if several else results[0]


def loglikelihood(model: nn.Module, query_ids: Any, items_ids: Any, *, per_token: bool = False) -> Any:
    """The summed log-probability of each item's tokens after the query: [items].

    With `per_token` it is a list, in which each item has `.logprobs` and `.is_greedy`, both [tokens].
    Like `score`, it takes several requests.
    """
    scorer = Scorer(model)
    requests, several = _requests(query_ids, items_ids, scorer, scorer.scored)
    for at, request in requests.items():
        if not request.query and any(request.items):
            raise InputError(
                f"query_ids{at} is empty, so nothing predicts an item's first token; give it the start token"
            )
    found = zip(scorer.token_scores([*requests.values()]), requests.values(), strict=True)
    results = [(_by_item if per_token else _sums)(own, [*map(len, each.items)]) for own, each in [*found]]
    return results if several else results[0]


def _by_item(scores: Tensor, lengths: list[int]) -> list[TokenScores]:
    return [*map(TokenScores, scores[:, 0].split(lengths), scores[:, 1].bool().split(lengths))]


def _sums(scores: Tensor, lengths: list[int]) -> Tensor:
    """In a fixed order, unlike those of `index_add_`."""
    owners = torch.repeat_interleave(upload(lengths, scores.device, torch.int64), output_size=len(scores))
    return scores.new_zeros(len(lengths)).index_put_((owners,), scores[:, 0], accumulate=True)
