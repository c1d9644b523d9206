"""Projections whose weights vLLM has merged. A stock GEMM takes each merged matrix in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor

from ...dump.records import Stage
from ...matrices import Matrix, rows_of
from ...models.parts import FusedLinear, Tactics
from ...operands import Projection
from ...ops.projection import gated, project
from ...ops.stages import stage
from ...tactics import Stock


class Part(NamedTuple):
    """Rows of a weight that vLLM may have merged."""

    whole: Matrix
    whole_bias: Tensor | None
    rows: slice

    @property
    def weight(self) -> Matrix:
        return rows_of(self.whole, self.rows.start, self.rows.stop)

    @property
    def bias(self) -> Tensor | None:
        return None if self.whole_bias is None else self.whole_bias[self.rows]


@dataclass(frozen=True)
class MergedLinear(FusedLinear):
    merged: Projection = field(kw_only=True)  # which is not gated
    places: tuple[tuple[int, slice], ...] = field(kw_only=True)  # of each output: its matrix, and its rows

    @classmethod
    def of(
        cls, operation: str, names: tuple[str, ...], projection: Projection, parts: Sequence[Part]
    ) -> Self:
        keys = [*dict.fromkeys(id(each.whole) for each in parts)]
        wholes = {id(each.whole): each for each in parts}.values()
        matrices, biases = tuple(each.whole for each in wholes), tuple(each.whole_bias for each in wholes)
        places = tuple((keys.index(id(each.whole)), each.rows) for each in parts)
        return cls(
            operation, names, projection, merged=Projection(matrices, biases, projection.norm), places=places
        )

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
