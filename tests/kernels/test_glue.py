import pytest
import torch.nn.functional as F

from specialized_decode.kernels.glue import rms_norm, silu_multiply
from specialized_decode.operands import Norm

from ..tensors import error, random


@pytest.mark.parametrize("offset", [False, True])
def test_rms_norm_rounds_once(triton_target, offset):
    device, dtype = triton_target
    x, weight = random(3, 600, device=device, dtype=dtype)[:, :576], random(576, device=device, dtype=dtype)
    exact = F.rms_norm(x.double(), [576], weight.double() + offset, 0.1)
    assert error(rms_norm(x, Norm(weight, 0.1, offset)), exact) <= 1.1 * error(exact.to(dtype), exact) + 1e-6


def test_silu_multiply_rounds_once(triton_target):
    device, dtype = triton_target
    gate, up = random(2, 3, 1100, device=device, dtype=dtype, scale=4)
    exact = F.silu(gate.double()) * up
    assert error(silu_multiply(gate, up), exact) <= 1.1 * error(exact.to(dtype), exact) + 1e-6
