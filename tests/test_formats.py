"""What every weight format provides."""

import subprocess
import sys

import pytest
import torch

import specialized_decode as sd
from specialized_decode.formats import FORMATS, Bf16, Packed12, Weight
from specialized_decode.jit.compiler import source_folder
from specialized_decode.tactics import Packed, Shape, Skinny, Stock

SHAPE = Shape((1000, 24), 2048, packed_rows=32)
EXAMPLES = [Bf16(), Packed12(32)]
each_format = pytest.mark.parametrize("stored_as", EXAMPLES, ids=str)


def zeros(stored_as):
    return [torch.zeros(each.size, dtype=getattr(torch, each.dtype)) for each in stored_as.tensors(SHAPE)]


def test_every_format_has_an_example_and_its_struct():
    assert {type(each) for each in EXAMPLES} == set(FORMATS)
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


def test_a_tactic_reads_the_bytes_of_its_format():
    tactics = Stock(), Skinny(32, 4, 2), Packed(32, 4, 2)
    assert [SHAPE.bytes_read(tactic) / SHAPE.weight_bytes for tactic in tactics] == [1, 1, 0.75]


def test_formats_tactics_and_plans_load_without_torch():
    code = "import sys, specialized_decode.plan; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
