"""The kernels of a step on a serving engine's metadata, KV cache and GDN state."""

import dataclasses
import random as random_module

import pytest
import torch

from specialized_decode.errors import UnsupportedError
from specialized_decode.kernels.attention_decode import attention_decode, check_pages
from specialized_decode.kernels.gdn_verify import gdn_snapshots
from specialized_decode.kernels.host_rows import host_rows
from specialized_decode.operands import PAGE, DecodeMetadata, HostBatch, HostGdnState, Pages, RotaryTable
from specialized_decode.reference import gdn_verify as plain_gdn
from specialized_decode.reference import host_rows as plain_rows
from specialized_decode.spec import AttentionSpec

from ..tensors import NAN, error, in_fp64, random, same_bits
from . import test_attention
from .gdn_cases import SHIPPED, UNEQUAL, make_case


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_engines_batch_becomes_rows_with_their_angles(device, dtype):
    """The second request has drafts beyond its room, and the third is padding."""
    table, axes = random(50, 8, device=device, dtype=dtype), integers([0, 1, 2, 0], device)
    places = integers([7, 8, 9, 30, -1, -1, -1, -1, -1], device, torch.int64)
    positions = torch.randint(50, (3, 12), device=device)[:, :9]
    batch = HostBatch(integers([20, 3, 0], device), places, positions, 3)
    rows = host_rows(batch, RotaryTable(table, axes), AttentionSpec(4, 2, 64))
    assert rows.slots.tolist() == [0, 0, 0, 1, *[-1] * 5] and rows.positions.tolist() == [
        17,
        18,
        19,
        *[0] * 6,
    ]
    assert rows.cos_sin[2].tolist() == [table[positions[axes[i % 4], 2], i].item() for i in range(8)]
    expected = plain_rows.host_rows(batch, RotaryTable(table, axes))
    assert all(map(torch.equal, (*rows[:2], rows.cos_sin), (*expected[:2], expected.cos_sin)))


def as_vllm_keeps_them(pages, block):
    """[blocks, tokens, heads, K then V], shuffled, with room to spare after each block."""
    (requests, _), (_, heads, _, dim) = pages.table.shape, pages.keys.shape
    whole = torch.cat([each[pages.table.long()].transpose(2, 3).flatten(1, 2) for each in pages[:2]], -1)
    count = -(-whole.shape[1] // block)
    whole = torch.nn.functional.pad(whole, (0, 0, 0, 0, 0, count * block - whole.shape[1]), value=NAN)
    table = torch.randperm(requests * count, device=whole.device).view(requests, count)
    pool = whole.new_full((table.numel(), block + 1, heads, 2 * dim), NAN)[:, :block]
    pool[table] = whole.unflatten(1, (count, block))
    return Pages(*pool.transpose(1, 2).chunk(2, -1), table.int())


@pytest.mark.parametrize(
    ("family", "block", "width", "lengths"),
    [
        (test_attention.QWEN3_5, 576, 1, [575, 600]),
        (test_attention.QWEN3_5, 192, 4, [190]),
        (test_attention.QWEN3, 16, 1, [0, 16, 3 * PAGE + 5]),
        (test_attention.QWEN3, 16, 3, [15, 100]),
    ],
    ids=str,
)
def test_attention_on_vllms_cache_is_that_on_our_own(device, family, block, width, lengths):
    """The given angles are those of the positions, and the frequencies are then not read."""
    qkv, weights, own = test_attention.make(family, width * len(lengths), lengths, device)
    check_pages(theirs := as_vllm_keeps_them(own, block))
    places = [(slot, length + i) for slot, length in enumerate(lengths) for i in range(width)]
    rows = DecodeMetadata(*integers(places, device).T.contiguous(), width)
    angles = rows.positions[:, None] * weights.frequencies
    cos_sin = weights.rotary_scale * torch.cat([angles.cos(), angles.sin()], 1)
    blind = dataclasses.replace(weights, frequencies=NAN * weights.frequencies)
    out = attention_decode(*qkv, blind, theirs, rows._replace(cos_sin=cos_sin))
    assert error(out, attention_decode(*qkv, weights, own, rows)) < 2**-8
    for slot, position in places:
        for pool, expected in zip(theirs[:2], own[:2], strict=True):
            written = pool[theirs.table[slot, position // block], :, position % block]
            assert error(written, expected[own.table[slot, position // PAGE], :, position % PAGE]) < 2**-8
    held = sum(lengths) + len(places)
    assert all(int(pool[..., 0, :, 0].isfinite().sum()) == held for pool in theirs[:2])


def dealt(lengths, width, spec, device):
    """Rows for requests that hold so many tokens before the step. None is padding."""
    places = integers([-(each is None) for each in lengths], device, torch.int64).repeat_interleave(width)
    totals = integers([0 if each is None else each + width for each in lengths], device)
    rotary = RotaryTable(torch.zeros(1, 2, device=device), integers([0], device))
    batch = HostBatch(totals, places, places.new_zeros(1, len(places)), width)
    return host_rows(batch, rotary, spec)._replace(cos_sin=None)


@pytest.mark.parametrize("seed", range(4))
def test_splits_are_dealt_by_length_and_each_to_one_block(device, seed):
    draw = random_module.Random(seed)
    lengths = [draw.choice([None, 0, 100, 3000, 50_000]) for _ in range(draw.choice([2, 5, 64]))]
    blocks, splits, most = dealt(lengths, 1, AttentionSpec(1, 1, 64), device).shares
    counts = splits.tolist()
    expected = [[request, split, count] for request, count in enumerate(counts) for split in range(count)]
    assert blocks[: len(expected), :3].tolist() == expected and (blocks[len(expected) :, 0] == -1).all()
    by_length = [count for _, count in sorted(each for each in zip(lengths, counts, strict=True) if each[0])]
    assert by_length == sorted(by_length) and all(1 <= each <= most for each in by_length) and counts[0]


@pytest.mark.parametrize(
    ("family", "width", "lengths"),
    [
        (test_attention.QWEN3_5, 1, [3, 900, None, 70]),
        (test_attention.QWEN3, 1, [None, 500, 0]),
        (test_attention.QWEN3_5, 4, [600, 20, None]),
    ],
    ids=str,
)
def test_attention_with_splits_by_length_is_that_with_equal_ones(device, family, width, lengths):
    qkv, weights, pages = test_attention.make(
        family, width * len(lengths), [each or 0 for each in lengths], device
    )
    rows, copy = dealt(lengths, width, AttentionSpec(*family[:3]), device), Pages(*map(torch.clone, pages))
    assert rows.shares.splits.max() == rows.shares.splits[lengths.index(max(filter(None, lengths)))] > 1
    out, expected = (
        attention_decode(*qkv, weights, *each) for each in ((pages, rows), (copy, rows._replace(shares=None)))
    )
    assert error(out, expected) < 2**-7 and not out[rows.slots < 0].any()
    assert all(map(same_bits, pages[:2], copy[:2]))


def test_a_cache_that_attention_cannot_take_is_refused():
    pool, table = torch.zeros(2, 2, 32, 64, dtype=torch.bfloat16), torch.zeros(1, 2, dtype=torch.int32)
    with pytest.raises(UnsupportedError, match="blocks of 8 tokens"):
        check_pages(Pages(pool[:, :, :8], pool[:, :, :8], table))
    with pytest.raises(UnsupportedError, match="strides"):
        check_pages(Pages(pool.mT, pool.mT, table))


@pytest.mark.parametrize(
    ("spec", "width", "accepted", "state_dtype"),
    [
        (SHIPPED, 4, [3], torch.float32),
        (SHIPPED, 2, [2, 0, 1], torch.bfloat16),
        (UNEQUAL, 3, [1, 4, 0], torch.float32),
        (UNEQUAL, 1, [2], torch.float32),
    ],
    ids=str,
)
def test_a_verify_step_leaves_a_state_after_each_token(device, spec, width, accepted, state_dtype):
    """Each request has four slots. One that has accepted nothing is padding."""
    count = 1 + 4 * len(accepted)
    case = make_case(spec, width * len(accepted), device, slots=count, state_dtype=state_dtype, history=6)
    slots = (1 + torch.randperm(count - 1, device=device)).view(-1, 4) * integers(accepted, device)[
        :, None
    ].sign()
    held = HostGdnState(case.state, slots.int(), integers(accepted, device).clamp(min=1))
    before, exact = [each.clone() for each in case.state], in_fp64(held)
    out, expected = torch.full_like(case.inputs[3], NAN), in_fp64(case.inputs[3])
    plain_gdn.gdn_snapshots(in_fp64(case.inputs), in_fp64(case.weights), exact, width, expected)
    gdn_snapshots(case.inputs, case.weights, held, width, out)
    assert error(out, expected) < 2**-8 and torch.equal(case.state.conv.double(), exact.state.conv)
    assert error(case.state.recurrent, exact.state.recurrent) < (
        1e-5 if state_dtype == torch.float32 else 2**-8
    )
    idle = [0, *slots[:, width:].flatten().tolist()]
    assert same_bits(case.state.recurrent[idle], before[0][idle])


@pytest.mark.gpu
def test_a_verify_step_of_many_requests():
    spec = dataclasses.replace(SHIPPED, key_heads=16, value_heads=32)
    test_a_verify_step_leaves_a_state_after_each_token("cuda", spec, 4, [1, 2, 3, 4] * 4, torch.float32)
