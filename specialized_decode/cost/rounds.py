"""What a round costs: the drafts, the verify step, the drafter's new cache entries, and the commit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..formats import Int4
from .blocks import Weight
from .drafters import Drafter
from .families import Model, read_model
from .fields import Fields
from .step import Cost, ElementBytes, Stage, Step, block_cost, element_bytes, products, stages
from .storage import Storage

_DRAFT_HEAD = Int4()


@dataclass(frozen=True)
class Round:
    drafter: str
    plain: Cost  # of a decode step without the drafter


def round_stage(fields: Mapping[str, object], step: Step, drafter: Drafter) -> tuple[Stage, Round]:
    model = read_model(fields)
    storage = Storage(fields, model, step.format)
    sizes = element_bytes(Fields(fields), step, storage.element_bytes)
    (verify,), (plain,) = stages(fields, step), stages(fields, replace(step, drafts=0))
    own = Cost.sum([*_drafting(drafter, step, sizes), *_observing(drafter, step, sizes)])
    components = {
        "drafter": replace(own, layers=len(drafter.stack.layers), parameters=drafter.parameters),
        "draft_lm_head": _draft_head(model, storage, step, 1 if drafter.by_block else step.drafts),
        **verify.components,
    }
    if gdn := components.get("linear_attention"):  # a verify step leaves the state to the commit
        updates = 2 * step.batch * step.new_tokens * verify.state_bytes_per_sequence // sizes.state
        components["linear_attention"] = replace(gdn, write_bytes=0)
        components["commit"] = Cost(gdn.layers, 0, gdn.write_bytes, gdn.write_bytes, updates)
    kv = verify.kv_bytes_per_token + sizes.kv * sum(mixer.kv for mixer, _ in drafter.stack.layers)
    return replace(verify, components=components, kv_bytes_per_token=kv), Round(drafter.name, plain.total)


def _unquantized(weights: Iterable[Weight], drafter: Drafter, tokens: int) -> Cost:
    size = sum(weight.size for weight in weights) * drafter.storage.element_bytes
    return Cost(read_bytes=size, flops=tokens * products(weights))


def _drafting(drafter: Drafter, step: Step, sizes: ElementBytes) -> Iterator[Cost]:
    whole = replace(step, pack_weights=False)
    singly = (replace(whole, context=step.context + index, drafts=0) for index in range(step.drafts))
    for each in [whole] if drafter.by_block else singly:
        yield _unquantized(drafter.drafting, drafter, each.batch * each.new_tokens)
        for index, layer in enumerate(drafter.stack.layers):
            yield from (block_cost(block, index, each, drafter.storage, sizes) for block in layer)


def _observing(drafter: Drafter, step: Step, sizes: ElementBytes) -> Iterator[Cost]:
    """Each verified token gets keys and values in each of the drafter's layers."""
    tokens = step.batch * step.new_tokens
    yield _unquantized(drafter.observing, drafter, tokens)
    for index, (mixer, _) in enumerate(drafter.stack.layers):
        for weight, size in drafter.storage.each_weight(mixer, index):
            if weight.module in ("k_proj", "v_proj"):
                yield Cost(read_bytes=size, flops=tokens * products([weight]))
        yield Cost(write_bytes=tokens * mixer.kv * sizes.kv)


def _draft_head(model: Model, storage: Storage, step: Step, passes: int) -> Cost:
    """The head's copy in INT4. A head that is quantized already, or too odd for that, is read as it is."""
    weight, size = storage.each_weight(model.head, None)[0]
    if size == weight.size * storage.element_bytes and weight.columns % _DRAFT_HEAD.group == 0:
        size = _DRAFT_HEAD.matrix_bytes(weight.rows, weight.columns)
    return Cost(1, 0, passes * size, 0, step.batch * step.drafts * products([weight]))
