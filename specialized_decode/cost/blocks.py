"""What one GPU holds of each kind of block.

Under tensor parallelism, a block is the same block with fewer heads or columns.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from .._arithmetic import ceil_div
from ..errors import InputError
from ..spec import AttentionSpec, GdnSpec, MlpSpec, ProjectionSpec, TensorParallel, head_projection


@dataclass(frozen=True)
class Weight:
    """One tensor of a block. A token is multiplied by it if it has `columns`; a norm or a bias has none.

    `module` is the name, within its block or expert, of a projection that a checkpoint may quantize.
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
    borrows_kv: bool = False  # it reads another layer's cache, and has none
    window: int | None = None
    key_flops: int = 0  # for each token and each key that it sees
    # Latent attention may instead expand its cache: the FLOPs for each old token, and `key_flops` after that.
    expanded_flops: tuple[int, int] | None = None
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


def linear(module: str | None, rows: int, columns: int, bias: bool = False) -> tuple[Weight, ...]:
    return (Weight(rows, columns, module), *([Weight(rows)] if bias else []))


def _linears(spec: ProjectionSpec, bias: bool = False, within: str = "") -> tuple[Weight, ...]:
    modules = (linear(f"{within}{name}", rows, spec.inputs, bias) for name, rows in spec.outputs.items())
    return tuple(weight for weights in modules for weight in weights)


def _conv(channels: int, width: int, bias: bool = False) -> tuple[Weight, ...]:
    return linear(None, channels, width, bias)


def attention(
    hidden: int,
    spec: AttentionSpec,
    tp: int,
    *,
    window: int | None,
    qkv_bias: bool,
    out_bias: bool,
    sinks: bool,
    without: Collection[str] = (),
) -> Block:
    spec = spec.shard(TensorParallel(tp))
    qkv, out = spec.projections(hidden)
    qkv = replace(qkv, outputs={name: rows for name, rows in qkv.outputs.items() if name not in without})
    weights = (*_linears(qkv, qkv_bias), *_linears(out, out_bias), *([Weight(spec.heads)] if sinks else []))
    kv, key_flops = 2 * spec.kv_heads * spec.head_dim, 4 * spec.heads * spec.head_dim
    return Block("attention", weights, kv=kv, window=window, key_flops=key_flops)


@dataclass(frozen=True)
class LatentSpec:
    query_rank: int  # or 0, for one projection
    heads: int
    rank: int
    key_dim: int  # without the rotary part, which all heads share
    rotary_dim: int
    value_dim: int


def latent_attention(hidden: int, spec: LatentSpec, tp: int, *, bias: bool) -> Block:
    """Multi-head latent attention (MLA). Each rank holds the down projections and the whole cache."""
    heads, latent = TensorParallel(tp).divide(spec.heads, "attention heads"), spec.rank + spec.rotary_dim
    queries, entries = heads * (spec.key_dim + spec.rotary_dim), heads * (spec.key_dim + spec.value_dim)
    query = linear("q_proj", queries, hidden)
    if rank := spec.query_rank:
        query = (*linear("q_a_proj", rank, hidden, bias), Weight(rank), *linear("q_b_proj", queries, rank))
    weights = (
        *query,
        *linear("kv_a_proj_with_mqa", latent, hidden, bias),
        Weight(spec.rank),
        *linear("kv_b_proj", entries, spec.rank),
        *linear("o_proj", hidden, heads * spec.value_dim, bias),
    )
    # Absorbed, kv_b_proj multiplies a token's queries and outputs, at the cost of expanding its latent.
    expanded = 2 * entries * spec.rank, 2 * (queries + heads * spec.value_dim)
    return Block(
        "attention", weights, kv=latent, key_flops=2 * heads * (latent + spec.rank), expanded_flops=expanded
    )


@dataclass(frozen=True)
class DeltaSpec:
    heads: int
    head_dim: int
    conv_width: int


def delta_attention(hidden: int, spec: DeltaSpec, tp: int) -> Block:
    """Kimi Delta Attention (KDA): GDN with a decay for each channel, and both gates of low rank."""
    heads, dim = TensorParallel(tp).divide(spec.heads, "KDA heads"), spec.head_dim
    width, state = heads * dim, heads * dim * dim
    weights = (
        *(Weight(width, hidden, f"{name}_proj") for name in "qkv"),
        *_conv(3 * width, spec.conv_width),
        *(Weight(dim, hidden, f"{gate}_a_proj") for gate in "fg"),
        *(Weight(width, dim, f"{gate}_b_proj") for gate in "fg"),
        Weight(heads, hidden, "b_proj"),
        Weight(heads + width + dim),  # A_log, dt_bias and the gated norm
        Weight(hidden, width, "o_proj"),
    )
    conv_state = 3 * width * (spec.conv_width - 1)
    return Block("linear_attention", weights, conv_state=conv_state, state=state, state_flops=6 * state)


def gdn(hidden: int, spec: GdnSpec, tp: int) -> Block:
    spec = spec.shard(TensorParallel(tp))
    inputs, out = spec.projections(hidden)
    weights = (
        *_linears(inputs),
        *_conv(spec.channels, spec.conv_width),
        Weight(2 * spec.value_heads),  # A_log, dt_bias
        Weight(spec.value_dim),  # the gated norm
        *_linears(out),
    )
    state = spec.values * spec.key_dim
    # Three products with the state: k S, the rank-one update, and q S.
    return Block(
        "linear_attention",
        weights,
        conv_state=spec.channels * (spec.conv_width - 1),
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
    inner = TensorParallel(tp).divide(inner, "Mamba channels")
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
    heads = TensorParallel(tp).divide(spec.heads, "Mamba heads")
    inner = heads * spec.head_dim
    channels = inner + 2 * TensorParallel(tp).divide_or_copy(spec.groups, "Mamba groups") * spec.state_dim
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
    up, down = MlpSpec(intermediate, gated).shard(TensorParallel(tp)).projections(hidden)
    return *_linears(up, bias, within), *_linears(down, bias, within)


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
    expert = feed_forward(latent or hidden, intermediate, tp, gated=gated, bias=bias)
    return Block("experts", linear(None, count, hidden, bias), expert, count, active)


def head(hidden: int, vocabulary: int, tp: int, *, tied: bool) -> Block:
    """The LM head with the final norm. A tied head is the embedding table, which no checkpoint quantizes."""
    (weight,) = _linears(head_projection(hidden, ceil_div(vocabulary, tp)))
    return Block("lm_head", (replace(weight, module=None) if tied else weight, Weight(hidden)))
