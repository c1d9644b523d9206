import math

import pytest
import torch

from specialized_decode.errors import InputError
from specialized_decode.kernels.gdn_prefill import gdn_prefill
from specialized_decode.operands import GdnState, PrefillMetadata, PrefillSize, Segment
from specialized_decode.ops.mixers import mix
from specialized_decode.reference import gdn_prefill as reference

from ..tensors import error, in_fp64, same_bits
from .gdn_cases import SHIPPED, UNEQUAL, make_case, with_transformers


def check(case, segments):
    """As exact as transformers in the same dtype, or for FP32 nearly exact."""
    packed, exact = PrefillMetadata(segments, case.inputs[0].device), in_fp64(case)
    stock = [
        with_transformers(
            [x[s.start : s.start + s.length] for x in case.inputs], case.weights, case.state, s.read_slot
        )
        for s in segments
    ]
    out = gdn_prefill(*case.inputs, case.weights, case.state, packed)
    exact_out = reference.gdn_prefill(*exact.inputs, exact.weights, exact.state, packed)
    assert error(out, exact_out) <= max(1e-4, 1.5 * error(torch.cat([each for each, _ in stock]), exact_out))
    for segment, (_, stock_state) in zip(segments, stock, strict=True):
        if segment.write_slot >= 0:
            expected = exact.state.recurrent[segment.write_slot]
            assert error(case.state.recurrent[segment.write_slot], expected) <= max(
                1e-4, 1.5 * error(stock_state, expected)
            )
    assert torch.equal(case.state.conv.double(), exact.state.conv)


@pytest.mark.parametrize(("spec", "key_major"), [(UNEQUAL, True), (SHIPPED, False)])
def test_packed_segments_go_from_their_read_slot_to_their_write_slot(triton_target, spec, key_major):
    device, dtype = triton_target
    case = make_case(spec, 1 + 2 + 64 + 131, device, slots=5, dtype=dtype, key_major=key_major)
    before = [pool.clone() for pool in case.state]
    check(
        case,
        [Segment(0, 1, 0, 0, 0), Segment(1, 2, 9, 1, 1), Segment(3, 64, 0, 2, -1), Segment(67, 131, 5, 3, 4)],
    )
    assert all(same_bits(pool[2:4], old[2:4]) for pool, old in zip(case.state, before, strict=True))


def test_branches_see_what_their_own_pass_writes(triton_target):
    device, dtype = triton_target
    case = make_case(UNEQUAL, 66 + 2 + 70, device, dtype=dtype)
    apart, exact = GdnState(*(pool.clone() for pool in case.state)), in_fp64(case)
    segments = [Segment(0, 66, 0, 1, 1), Segment(66, 2, 66, 1, -1), Segment(68, 70, 66, 1, -1)]
    out = gdn_prefill(*case.inputs, case.weights, case.state, PrefillMetadata(segments, device))
    for each in segments:
        own, alone = (
            slice(each.start, each.start + each.length),
            PrefillMetadata([each._replace(start=0)], device),
        )
        assert error(out[own], gdn_prefill(*(x[own] for x in case.inputs), case.weights, apart, alone)) < 1e-3
    assert (
        error(
            out,
            reference.gdn_prefill(
                *exact.inputs, exact.weights, exact.state, PrefillMetadata(segments, device)
            ),
        )
        < 0.01
    )
    assert all(error(pool, expected) < 1e-4 for pool, expected in zip(case.state, apart, strict=True))


def test_segments_longer_than_the_input_are_an_error():
    case = make_case(UNEQUAL, 4, "cpu")
    with pytest.raises(InputError, match="hold 5 tokens, but the input only 4"):
        mix(
            case.inputs,
            case.weights,
            case.state,
            PrefillMetadata([Segment(0, 5, 0, 0, 0)], torch.device("cpu")),
        )


@pytest.mark.parametrize(
    "gates", ["log-decay -25", "log-decay 0", "mixed extremes", "zero keys", "one key", "two keys"]
)
def test_extreme_gates(triton_target, gates):
    device, dtype = triton_target
    case = make_case(UNEQUAL, 64, device, dtype=dtype, key_major=True)
    qkv, a, b, _ = case.inputs
    case.weights.dt_bias.zero_()
    if gates == "log-decay -25":
        a.fill_(25), case.weights.a_log.zero_()
    elif gates == "log-decay 0":
        a.fill_(-100)
    elif gates == "mixed extremes":
        a[:10:2] = torch.tensor([-100, 0, 20, 89, 1e4])[:, None]
        case.weights.a_log[0] = math.log(16)
    elif gates == "zero keys":
        case.weights.conv_weight[:128], case.weights.conv_bias[:128] = 0, 0
    else:  # the worst cases for the triangular solve
        qkv[:, :128] = (
            qkv[:1, :128].clone() if gates == "one key" else qkv[:2, :128].repeat(32, 1) + qkv[:, :128] / 50
        )
        a.fill_(-100), b.fill_(3)
    check(case, [Segment(0, 64, 0, 1, 1)])


def test_padding_gives_zeros_and_changes_nothing(triton_target):
    device, dtype = triton_target
    case, packed = (
        make_case(UNEQUAL, 32, device, dtype=dtype),
        PrefillMetadata([Segment(0, 5, 0, 0, -1)], device),
    )
    for x in case.inputs:
        x[5:] = torch.nan
    before = [pool.clone() for pool in case.state]
    out = gdn_prefill(
        *case.inputs, case.weights, case.state, PrefillMetadata(packed.all, device, PrefillSize(32, 2))
    )
    assert (
        same_bits(out[:5], gdn_prefill(*(x[:5] for x in case.inputs), case.weights, case.state, packed))
        and not out[5:].any()
    )
    assert all(map(same_bits, case.state, before))
