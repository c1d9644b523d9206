"""What one GPU holds of each kind of block.

Under tensor parallelism, a block is the same block with fewer heads or columns.
"""

from dataclasses import dataclass, replace

from ..errors import InputError
from ..spec import AttentionSpec, GdnSpec


@dataclass(frozen=True)
class Weight:
    """A token is multiplied by it if it has `columns`; a norm or a bias has none.

    `module` is the name, within its block, of a projection that a checkpoint may quantize.
    """

    rows: int
    columns: int = 0
    module: str | None = None

    @property
    def size(self) -> int:
        return self.rows * max(self.columns, 1)


@dataclass(frozen=True)
class Block:
    """A mixer, a feed-forward or the head. Sizes are in elements."""

    component: str
    weights: tuple[Weight, ...]
    expert: tuple[Weight, ...] = ()  # one of `experts` alike, of which a token takes `active`
    experts: int = 0
    active: int = 0
    kv: int = 0  # cached for each token
    window: int | None = None
    key_flops: int = 0  # for each token and each key that it sees
    conv_state: int = 0  # for each sequence
    state: int = 0  # for each sequence
    state_flops: int = 0  # for each token
    module: str = ""

    def plus(self, *weights: Weight) -> "Block":
        return replace(self, weights=(*self.weights, *weights))

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights) + self.experts * sum(
            weight.size for weight in self.expert
        )


def divided(count: int, tp: int, what: str) -> int:
    if count % tp:
        raise InputError(f"tp={tp} does not divide the {count} {what}")
    return count // tp


def _divided_or_copied(count: int, tp: int, what: str) -> int:
    """With more GPUs than heads, several GPUs keep the same head."""
    return 1 if tp % count == 0 else divided(count, tp, what)


def linear(module: str | None, rows: int, columns: int, bias: bool = False) -> tuple[Weight, ...]:
    return (Weight(rows, columns, module), *([Weight(rows)] if bias else []))


def _conv(channels: int, width: int, bias: bool = False) -> tuple[Weight, ...]:
    return linear(None, channels, width, bias)


def attention(
    hidden: int,
    spec: AttentionSpec,
    tp: int,
    *,
    window: int | None,
    gate: bool,
    qkv_bias: bool,
    out_bias: bool,
    sinks: bool,
) -> Block:
    heads = divided(spec.heads, tp, "attention heads")
    q, kv = heads * spec.head_dim, _divided_or_copied(spec.kv_heads, tp, "key-value heads") * spec.head_dim
    weights = (
        *linear("q_proj", 2 * q if gate else q, hidden, qkv_bias),
        *linear("k_proj", kv, hidden, qkv_bias),
        *linear("v_proj", kv, hidden, qkv_bias),
        *linear("o_proj", hidden, q, out_bias),
        *([Weight(heads)] if sinks else []),
    )
    return Block("attention", weights, kv=2 * kv, window=window, key_flops=4 * q)


def gdn(hidden: int, spec: GdnSpec, tp: int, *, merged: bool) -> Block:
    """`merged` checkpoints keep qkv with z, and b with a."""
    heads = divided(spec.value_heads, tp, "GDN value heads")
    channels = replace(
        spec, key_heads=divided(spec.key_heads, tp, "GDN key heads"), value_heads=heads
    ).channels
    values = heads * spec.value_dim
    inputs = (
        {"qkvz": channels + values, "ba": 2 * heads}
        if merged
        else {"qkv": channels, "z": values, "b": heads, "a": heads}
    )
    weights = (
        *(Weight(rows, hidden, f"in_proj_{name}") for name, rows in inputs.items()),
        *_conv(channels, spec.conv_width),
        Weight(2 * heads),  # A_log, dt_bias
        Weight(spec.value_dim),  # the gated norm
        *linear("out_proj", hidden, values),
    )
    state = values * spec.key_dim
    # Three products with the state: k S, the rank-one update, and q S.
    return Block(
        "linear_attention",
        weights,
        conv_state=channels * (spec.conv_width - 1),
        state=state,
        state_flops=6 * state,
    )


def mamba(
    hidden: int,
    tp: int,
    *,
    inner: int,
    state_dim: int,
    rank: int,
    conv_width: int,
    conv_bias: bool,
    bias: bool,
) -> Block:
    inner = divided(inner, tp, "Mamba channels")
    state = inner * state_dim
    weights = (
        *linear("in_proj", 2 * inner, hidden, bias),
        *_conv(inner, conv_width, conv_bias),
        *linear("x_proj", rank + 2 * state_dim, inner),
        Weight(rank + 2 * state_dim),  # the norms of dt, B and C
        *linear("dt_proj", inner, rank, bias=True),
        Weight(state + inner),  # A_log, D
        *linear("out_proj", hidden, inner, bias),
    )
    # Two products with the state: the update by B, and the read by C.
    return Block("mamba", weights, conv_state=inner * (conv_width - 1), state=state, state_flops=4 * state)


@dataclass(frozen=True)
class Mamba2Spec:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int


def mamba2(
    hidden: int, spec: Mamba2Spec, tp: int, *, conv_bias: bool, in_bias: bool, out_bias: bool, norm: bool
) -> Block:
    heads = divided(spec.heads, tp, "Mamba heads")
    inner = heads * spec.head_dim
    channels = inner + 2 * _divided_or_copied(spec.groups, tp, "Mamba groups") * spec.state_dim
    weights = (
        *linear("in_proj", inner + channels + heads, hidden, in_bias),
        *_conv(channels, spec.conv_width, conv_bias),
        Weight(3 * heads),  # A_log, D, dt_bias
        *([Weight(inner)] if norm else []),
        *linear("out_proj", hidden, inner, out_bias),
    )
    state = inner * spec.state_dim
    return Block(
        "mamba", weights, conv_state=channels * (spec.conv_width - 1), state=state, state_flops=4 * state
    )


def feed_forward(
    hidden: int, intermediate: int, tp: int, *, gated: bool = True, bias: bool = False, within: str = ""
) -> tuple[Weight, ...]:
    columns = divided(intermediate, tp, "feed-forward columns")
    return (
        *(linear(f"{within}gate_proj", columns, hidden, bias) if gated else ()),
        *linear(f"{within}up_proj", columns, hidden, bias),
        *linear(f"{within}down_proj", hidden, columns, bias),
    )


def experts(
    hidden: int,
    count: int,
    active: int,
    intermediate: int,
    tp: int,
    *,
    gated: bool = True,
    bias: bool = False,
    latent: int = 0,
) -> Block:
    """The router and the routed experts, which work at the width `latent` if there is one."""
    if active > count:
        raise InputError(f"the config sends each token to {active} of {count} experts")
    expert = feed_forward(latent or hidden, intermediate, tp, gated=gated, bias=bias, within="experts.0.")
    return Block("experts", linear(None, count, hidden, bias), expert, count, active)


def head(hidden: int, vocabulary: int, tp: int, *, tied: bool) -> Block:
    """With the final norm. A tied head is the embedding table, which no checkpoint quantizes."""
    return Block(
        "lm_head", (Weight(-(-vocabulary // tp), hidden, None if tied else "lm_head"), Weight(hidden))
    )
