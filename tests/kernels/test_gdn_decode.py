import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from specialized_decode import jit
from specialized_decode.kernels.gdn_decode import gdn_decode
from specialized_decode.operands import GdnState
from specialized_decode.ops.mixers import _in_place
from specialized_decode.reference import gdn_decode as reference
from specialized_decode.spec import GdnSpec

from ..tensors import NAN, error, in_fp64, random, same_bits
from .gdn_cases import SHIPPED, UNEQUAL, make_case, with_transformers


def run(case, reads, writes=None, kernel=gdn_decode, **options):
    z = case.inputs[3]
    out = z.new_full(z.shape, NAN)
    slots = [torch.tensor(each, device=z.device, dtype=torch.int32) for each in (reads, writes or reads)]
    kernel(*case.inputs, case.weights, case.state, *slots, out, **options)
    return out


def run_beside_fp64(case, reads, writes=None, **options):
    exact = in_fp64(case)
    return run(case, reads, writes, **options), run(exact, reads, writes, reference.gdn_decode), exact.state


def check_against_transformers(case, slots, **options):
    stock = [
        with_transformers([x[i : i + 1] for x in case.inputs], case.weights, case.state, s)
        for i, s in enumerate(slots)
    ]
    stock_out, stock_state = torch.cat([out for out, _ in stock]), torch.stack([state for _, state in stock])
    out, exact, exact_state = run_beside_fp64(case, slots, **options)
    assert error(stock_out, exact) < 0.02, "the reference and transformers disagree"
    assert error(out, exact) <= 1.5 * error(stock_out, exact)
    assert error(case.state.recurrent[slots], exact_state.recurrent[slots]) <= 1.5 * error(
        stock_state, exact_state.recurrent[slots]
    )
    assert torch.equal(case.state.conv.double(), exact_state.conv)


@pytest.mark.parametrize("key_major", [False, True])
@pytest.mark.parametrize(
    ("spec", "slots", "options"),
    [
        (UNEQUAL, [3, 0, 2], {}),
        (UNEQUAL, [1], {"state_dtype": torch.bfloat16, "history": 4}),
        (GdnSpec(2, 2, 48, 32, 2), [1, 0], {"history": 1}),
        (SHIPPED, [2], {}),
        (UNEQUAL, [2, 1], {"dtype": torch.float16}),
        (SHIPPED, [2, 1], {}),
        (SHIPPED, [2, 1, 3], {"state_dtype": torch.bfloat16}),
    ],
)
def test_is_as_exact_as_transformers(device, spec, slots, options, key_major):
    check_against_transformers(
        make_case(spec, len(slots), device, key_major=key_major, **options), slots, chained=not key_major
    )


@pytest.mark.parametrize("spec", [UNEQUAL, SHIPPED])
def test_without_clusters(device, before_hopper, spec):
    check_against_transformers(make_case(spec, 2, device), [3, 1])


@pytest.mark.parametrize("key_major", [False, True])
def test_a_state_that_is_not_aligned(device, key_major):
    case = make_case(UNEQUAL, 2, device, key_major=key_major)
    pool = case.state.recurrent
    shifted = pool.new_empty(pool.numel() + 1).as_strided(pool.shape, pool.stride(), 1).copy_(pool)
    case.state = GdnState(shifted, case.state.conv)
    check_against_transformers(case, [3, 1])


def test_slots_skip_branch_and_leave_the_rest_alone(device):
    case = make_case(UNEQUAL, 5, device, slots=5)
    case.state.recurrent[4], case.state.conv[4] = NAN, NAN
    before = [pool.clone() for pool in case.state]
    out, exact, exact_state = run_beside_fp64(case, [0, -1, 2, 5, 3], [4, 1, -1, 1, 5])
    assert error(out, exact) < 3e-3 and not out[[1, 3]].any()
    for pool, old, new in zip(case.state, before, exact_state, strict=True):
        assert same_bits(pool[:4], old[:4]) and error(pool[4], new[4]) < 1e-5


def rows_that_stream(spec, device):
    return 2 * jit.gpu_of(device).sms // spec.value_heads + 3


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("spec", [SHIPPED, GdnSpec(3, 9, 32, 96, 2), GdnSpec(5, 5, 64, 32, 4)], ids=str)
def test_a_large_batch_is_streamed_and_as_exact(device, launches, spec, chained):
    rows = rows_that_stream(spec, device)
    case = make_case(spec, rows, device, slots=rows + 1, history=spec.conv_width - chained)
    check_against_transformers(case, torch.randperm(rows + 1)[:rows].tolist(), chained=chained)
    assert launches == {"gdn_batch": 1}


@pytest.mark.parametrize("bare", [False, True])
def test_a_streamed_batch_skips_and_branches_over_more_rows_than_a_block_takes(device, launches, bare):
    spec = GdnSpec(4, 4, 32, 32, 4)
    rows = 9 * jit.gpu_of(device).sms * 2
    case = make_case(spec, rows, device, slots=2 * rows)
    if bare:
        case.weights = dataclasses.replace(case.weights, conv_weight=None, conv_bias=None, norm=None)
        case.state = GdnState(case.state.recurrent, None)
    reads = [
        (row, row, -1, row, 2 * rows)[kind] for row, kind in enumerate(torch.randint(5, (rows,)).tolist())
    ]
    writes = [
        (row, rows + row, -1, 2 * rows)[kind] for row, kind in enumerate(torch.randint(4, (rows,)).tolist())
    ]
    out, exact, exact_state = run_beside_fp64(case, reads, writes)
    assert error(out, exact) < 3e-3 and not out[[slot in (-1, 2 * rows) for slot in reads]].any()
    assert torch.allclose(case.state.recurrent.double(), exact_state.recurrent, rtol=1e-4, atol=1e-5)
    assert (bare or torch.equal(case.state.conv.double(), exact_state.conv)) and launches == {"gdn_batch": 1}


@pytest.mark.parametrize("dt", [-100, 0, 20, 89, 1e4])
@pytest.mark.parametrize("silent", [False, True])
def test_extreme_gates_and_zero_keys(device, dt, silent):
    case = make_case(UNEQUAL, 2, device)
    case.weights.dt_bias.zero_()
    case.inputs[1].fill_(dt)
    if silent:
        case.weights.conv_weight[:128], case.weights.conv_bias[:128] = 0, 0
    out, exact, exact_state = run_beside_fp64(case, [0, 1])
    assert torch.allclose(out.double(), exact, rtol=8e-3, atol=1e-4)
    assert torch.allclose(case.state.recurrent.double(), exact_state.recurrent, rtol=1e-4, atol=1e-5)


def test_a_slow_decay_does_not_drift(device):
    case = make_case(GdnSpec(1, 1, 8, 16, 4), 1, device, slots=1)
    case.state.recurrent.fill_(1)
    case.weights.dt_bias.zero_()
    case.weights.a_log.fill_(math.log(-math.log(0.999) / math.log(2)))
    case.inputs[1].zero_(), case.inputs[2].fill_(-1e4)
    for _ in range(1000):
        run(case, [0])
    assert (case.state.recurrent - 0.3677).abs().max() < 1e-4


def test_without_conv_and_norm(device):
    case = make_case(SHIPPED, 1, device)
    case.weights = dataclasses.replace(case.weights, conv_weight=None, conv_bias=None, norm=None)
    case.state = GdnState(case.state.recurrent, None)
    out, exact, exact_state = run_beside_fp64(case, [1])
    assert error(out, exact) < 3e-3 and error(case.state.recurrent, exact_state.recurrent) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "key_major"), [(1, False), (2, False), (96, False), (96, True)])
def test_the_shared_conv_state_shifts_once_however_many_blocks_there_are(rows, key_major):
    case = make_case(GdnSpec(16, 32, 128, 128, 4), rows, "cuda", slots=rows, key_major=key_major)
    check_against_transformers(case, list(range(rows)))


@pytest.mark.gpu
def test_the_last_slot_of_a_pool_beyond_two_to_the_31_elements():
    small = make_case(GdnSpec(16, 32, 128, 128, 4), 1, "cuda", slots=1)
    large = dataclasses.replace(
        small, state=GdnState(*(pool.new_empty(4097, *pool.shape[1:]) for pool in small.state))
    )
    for pool, first in zip(large.state, small.state, strict=True):
        pool[4096] = first[0]
    assert same_bits(run(large, [4096]), run(small, [0]))
    assert same_bits(large.state.recurrent[4096], small.state.recurrent[0])


@pytest.mark.parametrize("rows", [2, 70])
def test_interleaved_inputs_give_the_same_bits(device, rows):
    spec = GdnSpec(key_heads=2, value_heads=6, key_dim=32, value_dim=64, conv_width=4)
    case, slots = (
        make_case(spec, rows, device, slots=rows),
        torch.arange(rows, dtype=torch.int32, device=device),
    )
    qkvz, ba = random(rows, spec.channels + 384, device=device), random(rows, 12, device=device)
    sizes = SimpleNamespace(num_k_heads=2, num_v_heads=6, head_k_dim=32, head_v_dim=64)
    q, k, v, z, b, a = (
        x.flatten(1)
        for x in Qwen3NextGatedDeltaNet.fix_query_key_value_ordering(sizes, qkvz[:, None], ba[:, None])
    )
    outs = []
    for inputs, interleaved in (
        ((torch.cat([q, k, v], 1), a, b, z), False),
        (_in_place(qkvz, ba, case.state), True),
    ):
        state, weights = (
            GdnState(*(pool.clone() for pool in case.state)),
            dataclasses.replace(case.weights, interleaved=interleaved),
        )
        gdn_decode(*inputs, weights, state, slots, slots, out := z.new_empty(rows, 384), chained=True)
        outs.append((out, *state))
    assert all(map(same_bits, *outs)) and outs[0][0].isfinite().all()


@pytest.mark.parametrize("rows", [2, 70])
def test_slots_below_the_first_are_outside_the_pool(device, rows):
    case = make_case(SHIPPED, rows, device)
    before, slots = (
        [pool.clone() for pool in case.state],
        torch.tensor([2] + [0] * (rows - 1), device=device, dtype=torch.int32),
    )
    gdn_decode(
        *case.inputs,
        case.weights,
        case.state,
        slots,
        slots,
        out := random(rows, 256, device=device),
        first_slot=1,
    )
    assert out[0].any() and not out[1:].any()
    assert all(
        same_bits(pool[:2], old[:2]) and not same_bits(pool[2], old[2])
        for pool, old in zip(case.state, before, strict=True)
    )
