"""Packed weights give every bit back, and their projection gives the bits of the one on BF16."""

import dataclasses
import random as draws

import pytest
import torch

from specialized_decode.kernels import packing
from specialized_decode.operands import CANDIDATES, Projection
from specialized_decode.tactics import Packed, Skinny
from specialized_decode.tactics.launch import Call, Operands

from ..gpus import H100
from ..tensors import NAN, random, same_bits
from .test_projection import make, run


def packed(projection, rows):
    """None if it has too many outliers."""
    projection = dataclasses.replace(projection, packed=packing.empty_copy(projection, rows))
    projection.packed.tensors[0].fill_(0x5A)
    packing.pack(
        projection, overflowed := torch.zeros(1, dtype=torch.int32, device=projection.weights[0].device)
    )
    return None if overflowed.item() else projection


def unpacked(projection):
    """The bits of the dequantized copy, and how many were outliers."""
    shape, copy = projection.shape, projection.packed
    listed = copy.tensors[0][:, 128 : 128 + 4 * copy.format.capacity(shape)].cpu()
    entries = listed.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    assert (entries.diff() >= 0).all() and (entries[:, -1] == 2**32 - 1).all()
    matrices = copy.format.dequantize(shape, copy.tensors)
    assert [each.shape for each in matrices] == [each.shape for each in projection.weights]
    return bits_of(dataclasses.replace(projection, weights=matrices)), int((entries != 2**32 - 1).sum())


def bits_of(projection):
    return torch.cat(projection.weights).cpu().view(torch.int16).long() & 0xFFFF


def with_bits(bits, device):
    return Projection((bits.to(torch.int16).view(torch.bfloat16).to(device),), (None,))


def scatter(projection, values, one_in):
    for weight in projection.weights:
        places = torch.randperm(weight.numel())[: weight.numel() // one_in]
        weight.view(-1)[places] = torch.tensor(values)[torch.randint(len(values), places.shape)].to(weight)


def test_every_bf16_comes_back_from_inside_a_window(device):
    projection = packed(
        with_bits(torch.arange(2**16).view(2, 128, 256).transpose(0, 1).reshape(128, 512), device), 20
    )
    bits, outliers = unpacked(projection)
    assert torch.equal(bits, bits_of(projection)) and outliers == 0


def test_every_sign_and_exponent_comes_back_as_an_outlier(device):
    bits = torch.randint(0x3800, 0x4000, (512, 320))
    bits[range(512), torch.randint(320, (512,))] = torch.arange(512) << 7 | torch.randint(128, (512,)) * (
        torch.arange(512) % 3 > 0
    )
    found, outliers = unpacked(packed(with_bits(bits, device), 32))
    assert torch.equal(found, bits) and outliers == 512 - 32


@pytest.mark.parametrize("seed", range(6))
def test_unpacking_gives_every_bit_back(device, seed):
    draw = draws.Random(seed)
    gated, k = seed % 3 == 0, 8 * draw.randint(1, 90)
    outputs = [draw.randint(1, 70)] * 2 if gated else [draw.randint(1, 70) for _ in range(draw.randint(1, 4))]
    projection = make(outputs, k, device, gated=gated)
    for weight in projection.weights:
        weight *= (2.0 ** torch.randint(-130, 120, (len(weight), 1))).to(weight)
    projection.weights[0][0] = 0
    scatter(projection, [0.0, -0.0, 1e-40, -9.2e-41, float("inf"), -float("inf"), NAN, 3e38], 600)
    projection = packed(projection, 4 * draw.randint(1, 16))
    assert torch.equal(unpacked(projection)[0], bits_of(projection))


def test_a_tile_takes_outliers_up_to_its_capacity_and_no_more(device):
    projection = Projection((torch.ones(48, 512, dtype=torch.bfloat16, device=device),), (None,))
    projection.weights[0][17, :127] = 0
    assert unpacked(full := packed(projection, 16))[1] == 127
    assert (
        run(full.weights[0].new_ones(1, 512), full, Packed(16, 2, 2))
        == torch.tensor([512] * 17 + [385] + [512] * 30).to(full.weights[0])
    ).all()
    projection.weights[0][31, 511] = 0
    assert packed(projection, 16) is None


@pytest.mark.parametrize(
    "tactic", [Packed(20, 4, 3), Packed(8, 8, 1), Packed(48, 4, 2), Packed(64, 3, 2)], ids=str
)
@pytest.mark.parametrize(
    ("tokens", "outputs", "k", "fused"),
    [
        (1, (400, 92, 6, 6), 576, {"norm": True}),
        (3, (52, 20, 20), 200, {"norm": False, "bias": True}),
        (8, (124, 124), 1096, {"norm": True, "gated": True, "bias": True}),
        (13, (180,), 1024, {"residual": True}),
        (2, (601,), 128, {"norm": False}),
    ],
)
def test_the_product_has_the_bits_of_the_one_on_bf16(device, tactic, tokens, outputs, k, fused):
    projection = make(outputs, k, device, **fused)
    scatter(projection, [0.0, 1e-40, 3e4, -5e3, 7e2], 400)
    projection.weights[0][3, :3] = torch.tensor([float("inf"), 1, 1])
    projection.weights[0][5, 7] = NAN
    x, residual = (
        random(tokens, k, device=device, scale=3),
        random(tokens, projection.shape.width, device=device),
    )
    is_head = "norm" in fused and len(outputs) == 1
    candidates = (
        torch.zeros(2, tokens, CANDIDATES, dtype=torch.int64, device=device) if is_head else (None, None)
    )
    expected = run(
        x,
        projection,
        Skinny(tactic.rows, tactic.warps, 1),
        residual=residual,
        candidates=candidates[0],
        chained=True,
    )
    projection = packed(projection, tactic.rows)
    for weight in projection.weights:
        weight.fill_(NAN)
    options = {
        "residual": residual,
        "candidates": candidates[1],
        "following": (projection, Packed(tactic.rows, 1, 1)),
    }
    assert same_bits(run(x, projection, tactic, **options, chained=True), expected)
    assert expected.isfinite().float().mean() > 0.9 and (not is_head or torch.equal(*candidates))


def upcoming(projection, tactic, warps):
    """What a packed kernel of so many warps is told to prefetch for this projection."""
    call = Call(Operands(), None, projection, (projection, tactic), H100, None)
    return Packed(projection.packed.format.rows, warps, 2).params(call).upcoming


@pytest.mark.parametrize("seed", range(40))
def test_what_is_prefetched_lies_inside_the_next_copy_and_beyond_its_rings(seed):
    draw = draws.Random(seed)
    tactic, warps = (
        Packed(4 * draw.randint(2, 12), draw.choice([4, 8, 12]), draw.randint(1, 8)),
        draw.choice([4, 6, 8, 12]),
    )
    projection = Projection(
        (torch.empty(draw.randint(1, 9000), 8 * draw.randint(1, 700), dtype=torch.bfloat16),), (None,)
    )
    projection = dataclasses.replace(projection, packed=packing.empty_copy(projection, tactic.rows))
    (tiles,), found = projection.packed.tensors, upcoming(projection, tactic, warps)
    body, ring = (
        -(-projection.shape.inputs // 64) * tactic.rows * 96,
        tactic.warps * tactic.stages * tactic.rows * 96,
    )
    assert found.blocks or -(-len(tiles) // H100.sms) * body < ring + 2**14
    if found.blocks:
        tile, at = divmod(found.start - tiles.data_ptr(), tiles.shape[1])
        assert (
            at + warps * found.warp_bytes <= tiles.shape[1]
            and tile + found.blocks <= len(tiles)
            and at % 16 == 0
        )
        assert 0 <= tile // H100.sms * body + at - (tiles.shape[1] - body) - ring < 2**14 and found.warp_bytes
    assert not upcoming(projection, Skinny(8, 4, 2), warps).blocks


@pytest.mark.gpu
def test_a_packed_copy_beyond_two_to_the_31_bytes():
    weight = torch.zeros(248320, 8704, device="cuda", dtype=torch.bfloat16)
    weight[-320:] = random(320, 8704, device="cuda")
    x, projection = random(3, 8704, device="cuda"), packed(Projection((weight,), (None,)), 32)
    assert same_bits(run(x, projection, Packed(32, 4, 3)), run(x, projection, Skinny(32, 4, 3)))


def test_a_checksum_sees_one_flipped_bit_and_rows_that_trade_places(device, monkeypatch):
    monkeypatch.setattr(packing, "_SPAN_BYTES", 40_000)
    groups = [
        [random(9, 8, device=device)],
        [random(50, 1000, device=device), random(50, 1000, device=device)],
    ]
    checksums, (first, second) = packing.Checksums(groups), groups[1]
    before, draw = checksums(), draws.Random(0)
    assert packing.Checksums([[each.clone() for each in group] for group in groups])() == before
    for weight, at in [
        (first, 0),
        (second, -1),
        *((draw.choice(groups[1]), draw.randrange(50_000)) for _ in range(6)),
    ]:
        bit = 1 << draw.randrange(8)
        weight.view(-1).view(torch.uint8)[2 * at + at % 2] ^= bit
        assert [was == now for was, now in zip(before, checksums(), strict=True)] == [True, False]
        weight.view(-1).view(torch.uint8)[2 * at + at % 2] ^= bit
    assert checksums() == before and packing.Checksums([groups[0], [second, first]])()[1] != before[1]
    first[[0, 20]] = first[[20, 0]]
    assert checksums()[1] != before[1]
