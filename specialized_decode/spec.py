"""A model's dimensions, and the projections that follow from them, as plain data.

The binding, the presets' layers, the engines' shards and the roofline all take a layer's shapes from here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from .errors import InputError


class ConfigSize(Protocol):
    """Reads one size from a transformers config."""

    def __call__(self, key: str, default: int | None = None) -> int: ...


@dataclass(frozen=True)
class TensorParallel:
    """The ranks among which a layer's heads and columns are divided."""

    ranks: int
    uneven: str = "tp={ranks} does not divide the {count} {what}"  # the error, where they cannot be

    def divide(self, count: int, what: str) -> int:
        if count % self.ranks:
            raise InputError(self.uneven.format(ranks=self.ranks, count=count, what=what))
        return count // self.ranks

    def divide_or_copy(self, count: int, what: str) -> int:
        """One rank's heads, of a kind that several ranks keep a copy of when the ranks are the more."""
        return 1 if self.ranks % count == 0 else self.divide(count, what)


@dataclass(frozen=True)
class ProjectionSpec:
    """Linear modules that share an input, and so run as one launch. A size of 0 is not known yet."""

    operation: str
    outputs: Mapping[str, int]  # by the modules' names in transformers, in the order that our kernels take
    inputs: int
    gated: bool = False  # it gives SiLU(first) * second
    residual: bool = False  # it adds to the residual stream; any other reads that stream through a norm

    @property
    def rows(self) -> int:
        """The rows of all its weights, as an engine merges them."""
        return sum(self.outputs.values())


def _around_mixer(
    hidden: int, inputs: Mapping[str, int], output: str, width: int
) -> tuple[ProjectionSpec, ProjectionSpec]:
    return (
        ProjectionSpec("in projection", inputs, hidden),
        ProjectionSpec("out projection", {output: hidden}, width, residual=True),
    )


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    gated: bool = False  # each head of q is followed by its output gate

    @classmethod
    def from_config(cls, size: ConfigSize, *, gated: bool) -> "AttentionSpec":
        """The heads of a config's attention layers. Their windows differ from layer to layer."""
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        return cls(heads, size("num_key_value_heads", heads), size("head_dim", hidden // heads), gated=gated)

    def shard(self, tp: TensorParallel) -> "AttentionSpec":
        heads = tp.divide(self.heads, "attention heads")
        return replace(self, heads=heads, kv_heads=tp.divide_or_copy(self.kv_heads, "key-value heads"))

    def projections(self, hidden: int) -> tuple[ProjectionSpec, ProjectionSpec]:
        """The projections before and after the mixer."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        inputs = {"q_proj": 2 * queries if self.gated else queries, "k_proj": keys, "v_proj": keys}
        return _around_mixer(hidden, inputs, "o_proj", queries)


@dataclass(frozen=True)
class GdnSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False  # one weight holds qkv with z, and another b with a

    @classmethod
    def from_config(cls, size: ConfigSize, *, interleaved: bool) -> "GdnSpec":
        return cls(
            key_heads=size("linear_num_key_heads"),
            value_heads=size("linear_num_value_heads"),
            key_dim=size("linear_key_head_dim"),
            value_dim=size("linear_value_head_dim"),
            conv_width=size("linear_conv_kernel_dim"),
            interleaved=interleaved,
        )

    @property
    def values(self) -> int:
        """The width of v, of z and of the mixer's output."""
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.values

    def shard(self, tp: TensorParallel) -> "GdnSpec":
        value_heads = tp.divide(self.value_heads, "GDN value heads")
        return replace(self, value_heads=value_heads, key_heads=tp.divide(self.key_heads, "GDN key heads"))

    def projections(self, hidden: int) -> tuple[ProjectionSpec, ProjectionSpec]:
        """The projections before and after the mixer."""
        qkv, z, heads = self.channels, self.values, self.value_heads
        if self.interleaved:
            inputs = {"in_proj_qkvz": qkv + z, "in_proj_ba": 2 * heads}
        else:
            inputs = {"in_proj_qkv": qkv, "in_proj_a": heads, "in_proj_b": heads, "in_proj_z": z}
        return _around_mixer(hidden, inputs, "out_proj", self.values)


@dataclass(frozen=True)
class MlpSpec:
    """A dense feed-forward, or one expert."""

    inner: int
    gated: bool = True

    def shard(self, tp: TensorParallel, what: str = "feed-forward columns") -> "MlpSpec":
        return replace(self, inner=tp.divide(self.inner, what))

    def projections(self, hidden: int) -> tuple[ProjectionSpec, ProjectionSpec]:
        """The projections before and after the activation."""
        operation, names = ("gate and up", ("gate_proj", "up_proj")) if self.gated else ("up", ("up_proj",))
        return (
            ProjectionSpec(operation, dict.fromkeys(names, self.inner), hidden, gated=self.gated),
            ProjectionSpec("down", {"down_proj": hidden}, self.inner, residual=True),
        )


def head_projection(hidden: int, vocabulary: int) -> ProjectionSpec:
    return ProjectionSpec("LM head", {"lm_head": vocabulary}, hidden)


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    inner: int
    shared_inner: int  # 0 without a shared expert


@dataclass(frozen=True)
class DrafterSpec:
    """What a drafter reads of the model, and keeps in the cache."""

    mixers: tuple[AttentionSpec, ...] = ()
    remembered: int = 0  # features of the model's latest states
    taps: tuple[int, ...] = ()  # the model's layers whose outputs it reads, side by side; none for the last


@dataclass(frozen=True)
class ModelSpec:
    family: str
    hidden: int
    vocabulary: int
    mixers: tuple[AttentionSpec | GdnSpec, ...]
    experts: ExpertsSpec | None = None
