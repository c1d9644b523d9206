"""The shape of a projection, and the ways to run one."""

from dataclasses import astuple, dataclass, fields
from typing import ClassVar

MAX_SKINNY_TOKENS = 16  # and so of packed weights


@dataclass(frozen=True)
class Shape:
    """A projection with what is fused into it.

    `outputs` has one entry for each weight that shares the input.
    """

    outputs: tuple[int, ...]
    inputs: int
    bias: bool = False
    norm: bool = False
    gated: bool = False
    residual: bool = False
    dtype: str = "bfloat16"
    packed_rows: int | None = None  # of a tile, where there is a packed copy of the weights as well

    @property
    def width(self) -> int:
        """Outputs a token. A gated projection gives SiLU(first) * second."""
        return self.outputs[0] if self.gated else sum(self.outputs)

    @property
    def weight_bytes(self) -> int:
        return 2 * sum(self.outputs) * self.inputs

    def bytes_read(self, tactic: "Tactic") -> int:
        """Bases and outliers would add about a thousandth to packed weights."""
        return self.weight_bytes * 3 // 4 if isinstance(tactic, Packed) else self.weight_bytes

    def __str__(self) -> str:
        fused = [name for name in ("norm", "bias", "gated", "residual") if getattr(self, name)]
        fused += ["packed"] if self.packed_rows else []
        return " ".join([f"{'+'.join(map(str, self.outputs))} x {self.inputs}", *fused])


@dataclass(frozen=True)
class Tactic:
    def __str__(self) -> str:
        settings = ", ".join(
            f"{field.name}={value}" for field, value in zip(fields(self), astuple(self), strict=True)
        )
        return f"{type(self).__name__}({settings})" if settings else type(self).__name__


@dataclass(frozen=True)
class Stock(Tactic):
    """torch's own GEMM."""


@dataclass(frozen=True)
class Skinny(Tactic):
    """csrc/gemm/skinny.cu: tiles of `rows`, `warps` across K, each `stages` panels ahead."""

    rows: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Packed(Skinny):
    """csrc/formats/packed.cu: as `Skinny`, on the packed copy."""


@dataclass(frozen=True)
class SplitK(Tactic):
    """csrc/gemm/split_k.cu: tiles of `rows` shared by `warps`; K is cut `slices` ways in a block, `splits` in
    a cluster.
    """

    rows: int
    warps: int
    slices: int
    splits: int
    stages: int


@dataclass(frozen=True)
class Stream(Tactic):
    """csrc/common/stream.cu: as `SplitK`, but fed by the copy engine, in stages of `depth` panels, `window`
    of them in flight.
    """

    rows: int
    warps: int
    slices: int
    splits: int
    depth: int
    stages: int
    window: int


@dataclass(frozen=True)
class Wide(Tactic):
    """csrc/gemm/wide.cu: as `Stream`, with one warpgroup on wgmma and the whole ring in flight."""

    rows: int
    splits: int
    stages: int

    warps: ClassVar[int] = 4
    slices: ClassVar[int] = 1
    depth: ClassVar[int] = 1

    @property
    def window(self) -> int:
        return self.stages


# The names that plans are stored with.
TACTICS: dict[str, type[Tactic]] = {
    "stock": Stock,
    "skinny": Skinny,
    "packed": Packed,
    "split_k": SplitK,
    "stream": Stream,
    "wide": Wide,
}
