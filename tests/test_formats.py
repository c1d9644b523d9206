"""What every weight format provides."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import specialized_decode as sd
from specialized_decode.formats import FORMATS, Bf16, Fp8, Int4, Nvfp4, Packed12, Weight
from specialized_decode.jit.compiler import source_folder
from specialized_decode.matrices import pieces_of, values_of
from specialized_decode.operands import Projection
from specialized_decode.tactics import Packed, Shape, Skinny, Stock

from .matrices import quantized

SHAPE = Shape((1000, 24), 2048, packed_rows=32)
EXAMPLES = [Bf16(), Packed12(32)]
QUANTIZED = [Fp8(), Int4(zeros=True), Nvfp4()]
each_format = pytest.mark.parametrize("stored_as", EXAMPLES, ids=str)


def zeros(stored_as):
    return [torch.zeros(each.size, dtype=getattr(torch, each.dtype)) for each in stored_as.tensors(SHAPE)]


def test_every_format_has_an_example_and_its_struct():
    assert {type(each) for each in EXAMPLES + QUANTIZED} == set(FORMATS)
    assert all(
        f"struct {kind.struct} {{" in (source_folder() / kind.header()).read_text() for kind in FORMATS
    )


@each_format
def test_its_bytes_are_those_of_its_tensors_and_near_its_bits(stored_as):
    stored_as.check(SHAPE, tensors := zeros(stored_as))
    assert Weight(stored_as, tuple(tensors)).nbytes == stored_as.nbytes(SHAPE)
    assert 1 <= stored_as.nbytes(SHAPE) / (1024 * 2048 * stored_as.bits / 8) < 1.02


@each_format
@pytest.mark.parametrize(
    "spoil",
    [
        lambda last: [],
        lambda last: [last[1:]],
        lambda last: [last.float()],
        lambda last: [last.T.contiguous().T],
    ],
    ids=["missing", "misshapen", "another dtype", "strided"],
)
def test_a_wrong_tensor_is_named(stored_as, spoil):
    *others, last = zeros(stored_as)
    with pytest.raises(sd.InputError, match=stored_as.tensors(SHAPE)[-1].name):
        stored_as.check(SHAPE, [*others, *spoil(last)])


@pytest.mark.parametrize("stored_as", QUANTIZED, ids=str)
def test_a_quantized_projection_has_the_tensors_and_values_of_its_matrices(stored_as):
    matrices = quantized(stored_as, 1000, 2048), torch.ones(24, 2048, dtype=torch.bfloat16)
    projection = Projection(matrices, (None, None))
    assert projection.shape == dataclasses.replace(
        SHAPE, packed_rows=None, quantized=stored_as, plain_parts=1
    )
    stored_as.check(projection.shape, projection.tensors)
    assert projection.shape.bytes_read(Skinny(32, 4, 2)) == sum(each.nbytes for each in matrices)
    assert all(
        map(torch.equal, stored_as.dequantize(projection.shape, projection.tensors), map(values_of, matrices))
    )


@pytest.mark.parametrize("stored_as", [*QUANTIZED, Fp8(None, False), Nvfp4(48)], ids=repr)
def test_the_pieces_of_a_matrix_make_up_its_values(stored_as):
    pieces = [*pieces_of(matrix := quantized(stored_as, 301, 192), 10_000)]
    assert len(pieces) > 2 and torch.equal(torch.cat([*map(values_of, pieces)]), matrix.dequantize())


def test_a_launch_takes_no_two_quantized_formats():
    with pytest.raises(sd.UnsupportedError, match="not fp8 by block, nvfp4"):
        _ = Projection((quantized(Fp8(), 8, 64), quantized(Nvfp4(), 8, 64)), (None, None)).shape


def test_a_tactic_reads_the_bytes_of_its_format():
    tactics = Stock(), Skinny(32, 4, 2), Packed(32, 4, 2)
    assert [SHAPE.bytes_read(tactic) / SHAPE.weight_bytes for tactic in tactics] == [1, 1, 0.75]


def test_formats_tactics_and_plans_load_without_torch():
    code = "import sys, specialized_decode.plan; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
