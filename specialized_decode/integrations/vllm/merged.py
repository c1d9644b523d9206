"""Projections whose weights vLLM has merged. A stock GEMM takes each merged matrix in one launch."""

from dataclasses import dataclass, field

from torch import Tensor

from ...dump.records import Stage
from ...models.parts import FusedLinear, Tactics
from ...operands import Projection
from ...ops.projection import gated, project
from ...ops.stages import stage
from ...tactics import Stock


@dataclass(frozen=True)
class MergedLinear(FusedLinear):
    merged: Projection = field(kw_only=True)  # which is not gated
    places: tuple[tuple[int, slice], ...] = field(kw_only=True)  # of each output: its matrix, and its rows

    def __call__(
        self,
        x: Tensor,
        tactics: Tactics,
        residual: Tensor | None = None,
        candidates: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        if self.tactic_in(tactics) != Stock():
            return super().__call__(x, tactics, residual, candidates, out)
        with stage(
            lambda _: Stage(self.operation, self.modules, str(Stock()), self.merged.shape.weight_bytes)
        ):
            products = project(x, self.merged, Stock())
            outputs = tuple(products[matrix][:, rows] for matrix, rows in self.places)
            return (gated(*outputs),) if self.projection.gated else outputs
