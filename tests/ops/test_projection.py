"""The stock GEMM on a quantized matrix, which is expanded in pieces."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from specialized_decode.formats import Fp8
from specialized_decode.matrices import QuantizedMatrix
from specialized_decode.operands import Projection
from specialized_decode.ops import projection as ops
from specialized_decode.tactics import Stock

from ..matrices import quantized


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("into", [None, "residual", "out"])
def test_each_piece_is_freed_before_the_next_is_expanded(monkeypatch, into, biased):
    weight, x, target = quantized(Fp8(), 301, 256), torch.randn(3, 256), torch.randn(3, 301)
    bias = torch.randn(301) if biased else None
    expected = F.linear(x, weight.dequantize(), bias) + (target if into == "residual" else 0)
    dequantize, expanded, alive = QuantizedMatrix.dequantize, weakref.WeakSet(), []

    def counted(piece):
        alive.append(len(expanded))
        expanded.add(rows := dequantize(piece))
        return rows

    monkeypatch.setattr(QuantizedMatrix, "dequantize", counted)
    monkeypatch.setattr(ops, "_PLAIN_WEIGHTS", 128 * 256)
    (found,) = ops.project(x, Projection((weight,), (bias,)), Stock(), **({into: target} if into else {}))
    torch.testing.assert_close(found, expected)
    assert alive == [0, 0, 0]
