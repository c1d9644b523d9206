"""What a step costs one GPU.

Only weights, keys and values, and state are counted, each moved once.
"""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

from .. import limits
from .._arithmetic import ceil_div
from ..errors import InputError
from ..tactics import MAX_SKINNY_TOKENS
from .blocks import Block, Weight
from .families import Model, read_model
from .fields import Fields, checked_count, dtype_bytes
from .storage import Storage

_COMPONENTS = ("attention", "linear_attention", "mamba", "mlp", "experts", "per_layer_input", "lm_head")
_PACKED = ("attention", "linear_attention", "mlp", "lm_head")


@dataclass(frozen=True)
class Step:
    """`batch` sequences hold `context` tokens each, and gain `prefill` or `verify` more, or one.

    With `drafts`, it verifies that many and the token before them. A dtype or a `format` of None is the
    config's.
    """

    batch: int
    context: int
    prefill: int
    tp: int
    pp: int
    kv_dtype: object = None
    state_dtype: object = None
    conv_dtype: object = None
    verify: int = 0
    pack_weights: bool = False
    format: str | None = None
    drafts: int = 0

    def __post_init__(self) -> None:
        for name, least in {"batch": 1, "context": 0, "prefill": 0, "verify": 0, "tp": 1, "pp": 1}.items():
            limit = limits.RANKS if name in ("tp", "pp") else limits.COUNTED
            object.__setattr__(self, name, checked_count(getattr(self, name), name, least, limit.most))
        if self.prefill and self.verify:
            raise InputError("a step is either a prefill or a verify step")
        if self.drafts and (self.prefill or self.verify):
            raise InputError("a round has its own verify step: give a draft without prefill or verify")
        if self.drafts and self.tp * self.pp > 1:
            raise InputError("a round runs on one GPU: give a draft without tp or pp")

    @property
    def new_tokens(self) -> int:
        return max(self.prefill, self.verify, self.drafts + 1)

    @property
    def packed(self) -> bool:
        """Whether our step would read packed weights.

        It runs on one GPU, and pads a draft to a power of two.
        """
        width = 1 << (self.new_tokens - 1).bit_length()
        is_ours = not self.prefill and self.tp == self.pp == 1
        return self.pack_weights and is_ours and self.batch * width <= MAX_SKINNY_TOKENS


@dataclass(frozen=True)
class Cost:
    layers: int = 0
    parameters: int = 0
    read_bytes: int = 0
    write_bytes: int = 0
    flops: int = 0

    @property
    def bytes(self) -> int:
        return self.read_bytes + self.write_bytes

    @classmethod
    def sum(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls(*map(sum, zip(*map(astuple, costs), strict=True)))


@dataclass(frozen=True)
class Stage:
    """One GPU of one pipeline stage."""

    index: int
    layers: range
    components: dict[str, Cost]
    embedding_parameters: int  # of the tables that are not also the head
    kv_bytes_per_token: int
    state_bytes_per_sequence: int

    @property
    def total(self) -> Cost:
        return Cost(len(self.layers), *astuple(Cost.sum(self.components.values()))[1:])


@dataclass(frozen=True)
class ElementBytes:
    kv: int
    state: int
    conv: int


def element_bytes(config: Fields, step: Step, model_bytes: int) -> ElementBytes:
    def chosen(option: str, default: int, *keys: str) -> int:
        if (dtype := getattr(step, option)) is not None:
            return dtype_bytes(dtype, option)
        given = (
            dtype_bytes(config.get(key), f"the config's {key}")
            for key in keys
            if config.get(key, "auto") != "auto"
        )
        return next(given, default)

    return ElementBytes(
        chosen("kv_dtype", model_bytes),
        chosen("state_dtype", 4, "mamba_ssm_dtype", "mamba_ssm_cache_dtype"),
        chosen("conv_dtype", model_bytes, "mamba_cache_dtype"),
    )


def _distinct_experts(block: Block, tokens: int) -> float:
    """The expected number of experts read, if each token picks its own uniformly."""
    return block.experts * (1 - (1 - block.active / block.experts) ** tokens) if block.experts else 0


def _keys_seen(tokens: int, window: int | None) -> int:
    """The keys attended to, summed over the first `tokens` of a sequence, each of which sees itself and those
    before it in its window.
    """
    growing = tokens if window is None else min(tokens, window)
    return growing * (growing + 1) // 2 + (tokens - growing) * growing


def _attention_flops(block: Block, step: Step) -> int:
    """Of one sequence, in the cheaper way if there are two."""
    keys = _keys_seen(step.context + step.new_tokens, block.window) - _keys_seen(step.context, block.window)
    if block.expanded_flops is None:
        return keys * block.key_flops
    expansion, key_flops = block.expanded_flops
    return min(keys * block.key_flops, step.context * expansion + keys * key_flops)


def products(weights: Iterable[Weight]) -> int:
    return 2 * sum(weight.rows * weight.columns for weight in weights)


def block_cost(block: Block, layer: int | None, step: Step, storage: Storage, sizes: ElementBytes) -> Cost:
    # In a prefill, the head takes only each sequence's last token.
    tokens = step.batch * (1 if block.component == "lm_head" and step.prefill else step.new_tokens)
    common, experts = storage.bytes(block, layer)
    if step.packed and block.component in _PACKED:
        common -= storage.saved_by_packing(block, layer)
    weights = common + round(_distinct_experts(block, tokens) * (experts / max(block.experts, 1)))
    state = step.batch * (block.state * sizes.state + block.conv_state * sizes.conv)
    kv = step.batch * block.kv * sizes.kv
    old, new = (min(count, block.window or count) for count in (step.context, step.new_tokens))
    flops = tokens * (products(block.weights) + block.active * products(block.expert) + block.state_flops)
    flops += step.batch * _attention_flops(block, step)
    written = state + (0 if block.borrows_kv else new * kv)
    is_counted = layer is not None or block.component == "lm_head"
    return Cost(int(is_counted), block.parameters, weights + state + old * kv, written, flops)


def _stage(model: Model, index: int, step: Step, storage: Storage, sizes: ElementBytes) -> Stage:
    # Rounding up gives the spare layers to early stages, since the last also has the head.
    layers = range(*(ceil_div(len(model.layers) * edge, step.pp) for edge in (index, index + 1)))
    placed: list[tuple[Block, int | None]] = [
        (block, layer) for layer in layers for block in model.layers[layer]
    ]
    if index == 0:
        placed += [(block, None) for block in model.inputs.blocks]
    if index == step.pp - 1:
        placed.append((model.head, None))
    costs = {
        name: [
            block_cost(block, layer, step, storage, sizes)
            for block, layer in placed
            if block.component == name
        ]
        for name in _COMPONENTS
    }
    tables = model.inputs.table + (0 if model.tied and step.pp == 1 else model.embedding)
    return Stage(
        index,
        layers,
        {name: Cost.sum(each) for name, each in costs.items() if each},
        embedding_parameters=0 if index else tables,
        kv_bytes_per_token=sum(block.kv for block, _ in placed if not block.borrows_kv) * sizes.kv,
        state_bytes_per_sequence=sum(block.state for block, _ in placed) * sizes.state,
    )


def stages(fields: Mapping[str, object], step: Step) -> list[Stage]:
    model = read_model(fields, step.tp)
    storage = Storage(fields, model, step.format)
    if step.pp > len(model.layers):
        raise InputError(f"pp={step.pp} is more than the {len(model.layers)} layers")
    sizes = element_bytes(Fields(fields), step, storage.element_bytes)
    return [_stage(model, index, step, storage, sizes) for index in range(step.pp)]
