"""What every tactic provides, and what those with a kernel of ours share."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, Self

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..formats import Format
from . import footprints
from .launch import Call, Variant
from .shape import Shape

if TYPE_CHECKING:
    from torch import Tensor

    from ..jit import Gpu
    from ..operands import Projection

MAX_TOKENS = 64
MAX_SKINNY_TOKENS = 16  # and so of packed weights

_MAX_STAGES = 32
_MAX_CANDIDATE_STAGES = 16


@dataclass(frozen=True)
class Tactic(ABC):
    """A schedule for a projection. Its fields are positive integers, and are what a plan stores."""

    kernel: ClassVar[str]  # its file in csrc/gemm; empty without one
    on_wgmma: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        """The tactics of this kind that are worth timing."""

    @abstractmethod
    def check(self, shape: Shape, tokens: int, gpu: "Gpu") -> None:
        """Raises `UnsupportedError` if this tactic cannot run. Tactics come from files too."""

    @abstractmethod
    def sources(self, shape: Shape) -> tuple[str, ...]:
        """The names of the kernel and the format that it is compiled from."""

    def format_for(self, shape: Shape) -> Format:
        """The format in which it reads the weights."""
        return shape.format

    def fills_sm(self, tokens: int) -> bool:
        """Whether a block leaves too few registers for one of the next kernel."""
        return False

    def upcoming(self, projection: "Projection", gpu: "Gpu") -> "Tensor | None":
        """The bytes that each block asks for once it has spent its ring, if they are one stretch."""
        return None

    def __str__(self) -> str:
        settings = ", ".join(
            f"{field.name}={value}" for field, value in zip(fields(self), astuple(self), strict=True)
        )
        return f"{type(self).__name__}({settings})" if settings else type(self).__name__


@dataclass(frozen=True)
class Stock(Tactic):
    """torch's own GEMM."""

    kernel = ""

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        yield cls()

    def check(self, shape: Shape, tokens: int, gpu: "Gpu") -> None:
        """Stock takes any shape."""

    def sources(self, shape: Shape) -> tuple[str, ...]:
        return ()


class Tiled(Tactic):
    """A kernel of ours, which takes tiles of `rows` through a ring of `stages`."""

    max_tokens: ClassVar[int] = MAX_TOKENS
    # In a chain a stage takes its place on every SM, even where it has no tile: the next could put two blocks
    # there. That needs a kernel whose spare blocks do nothing.
    takes_spare_blocks: ClassVar[bool] = True
    keeps_parts_apart: ClassVar[bool] = False  # a tile lies within one weight

    rows: int
    stages: int

    @abstractmethod
    def variant(self, shape: Shape, tokens: int, *, aligned: bool) -> Variant:
        """How its kernel is compiled. With `aligned`, biases and outputs can move four at a time."""

    @abstractmethod
    def busy_blocks(self, shape: Shape, gpu: "Gpu") -> int:
        """The blocks that have a tile."""

    @abstractmethod
    def shared_bytes(self, shape: Shape, tokens: int) -> int:
        """The shared memory of a block."""

    @abstractmethod
    def _exists(self, shape: Shape) -> bool:
        """Whether its kernel has a variant with these fields."""

    def _check_needs(self, shape: Shape, gpu: "Gpu") -> None:
        """Checks what this kind alone needs of the shape or the GPU."""

    def params(self, call: Call) -> ctypes.Structure:
        """Its kernel's parameters."""
        return call.operands

    def sources(self, shape: Shape) -> tuple[str, ...]:
        return self.kernel, self.format_for(shape).name

    def check(self, shape: Shape, tokens: int, gpu: "Gpu") -> None:
        if self.stages > _MAX_STAGES or self.rows % row_unit(shape) or not self._exists(shape):
            raise UnsupportedError("the kernel has no such variant")
        self._check_needs(shape, gpu)
        if tokens > self.max_tokens:
            raise UnsupportedError(f"it takes at most {self.max_tokens} tokens")
        if self.shared_bytes(shape, tokens) > gpu.shared_per_block:
            raise UnsupportedError(f"it needs more shared memory than {gpu.name} has")
        shape.check()

    def is_large(self, shape: Shape, gpu: "Gpu") -> bool:
        """Its part in `footprints`.

        A projection after a norm is large, unless an SM has to take several of its blocks.
        """
        return shape.norm and self.busy_blocks(shape, gpu) <= gpu.sms

    def _panel_bytes(self, shape: Shape, tokens: int) -> int:
        stored_as = self.format_for(shape)
        return stored_as.panel_bytes(self.rows, shape.inputs) + (tokens + shape.norm) * 2 * stored_as.panel_k

    def _plane_bytes(self, tokens: int) -> int:
        return tokens * (ceil_div(self.rows - 3, 16) * 16 + 4) * 4

    def _deepest(self, shape: Shape, tokens: int, needed: int, gpu: "Gpu") -> list[Self]:
        """This tactic with as many stages as fit its share of an SM, if as many as it has do.

        With the `needed` stages it holds all its weights, and may take more.
        """
        large = self.is_large(shape, gpu)
        for stages in range(max(self.stages, min(needed, _MAX_CANDIDATE_STAGES)), self.stages - 1, -1):
            room = footprints.most(gpu) if large and stages == needed else footprints.room(gpu, large=large)
            deeper = replace(self, stages=stages)  # type: ignore[call-arg]  # a field of each subclass
            if deeper.shared_bytes(shape, tokens) <= room:
                return [deeper]
        return []


def row_unit(shape: Shape) -> int:
    """A tile has a multiple of so many rows."""
    return max(4, shape.format.row_unit * (1 + shape.gated))


def rough_cost(shape: Shape, tokens: int, rows: int, splits: int, gpu: "Gpu") -> float:
    """The rows of weights that the busiest SM reads. It ranks tilings, so that few have to be compiled.

    Tokens come from L2 and count a third; each tile has an overhead.
    """
    waves = ceil_div(shape.tiles(rows) * splits, gpu.sms)
    lighter = 16 / shape.format.bits
    return waves * ((rows + lighter * tokens / 3) / splits + lighter * 512 / shape.inputs)
