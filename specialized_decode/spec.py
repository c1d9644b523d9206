"""A model's dimensions, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0


@dataclass(frozen=True)
class GdnSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The width of the packed q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    inner: int
    shared_inner: int  # 0 without a shared expert


@dataclass(frozen=True)
class ModelSpec:
    family: str
    hidden: int
    vocabulary: int
    mixers: tuple[AttentionSpec | GdnSpec, ...]
    experts: ExpertsSpec | None = None
