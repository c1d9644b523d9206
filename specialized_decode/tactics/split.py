"""What the tactics share that cut K in a block and in a cluster."""

from typing import TYPE_CHECKING

from ..errors import UnsupportedError
from .base import Tiled
from .launch import Operands, Variant
from .shape import Shape

if TYPE_CHECKING:
    from ..jit import Gpu


class Split(Tiled):
    """A tile's rows are shared by `warps`. K is cut `slices` ways in a block, and `splits` in a cluster."""

    warps: int
    slices: int
    splits: int

    def variant(self, shape: Shape, tokens: int, *, aligned: bool) -> Variant:
        widths = self.rows // (1 + shape.gated), *[shape.plain_rows(self.rows)] * bool(shape.plain_parts)
        in_fours = aligned and all(n % 4 == 0 for n in (*shape.outputs, *widths))
        constants = {"kSlices": self.slices, "kSplits": self.splits, "kWidth": 4 if in_fours else 1}
        return Variant(Operands, self.warps * self.slices, constants, cluster=self.splits)

    def _exists(self, shape: Shape) -> bool:
        return self.splits <= 8 and self.warps * self.slices <= 16

    def _check_needs(self, shape: Shape, gpu: "Gpu") -> None:
        if self.splits > 1 and not gpu.clusters:
            raise UnsupportedError(f"{gpu.name} has no clusters")
