"""Packed weights on the GPUs whose SMs have 100 KB of shared memory and PDL, so that two stages share it."""

import dataclasses
import functools
import itertools
import random as draws
from unittest import mock

import pytest
import torch

from specialized_decode import jit
from specialized_decode.checkpoints.reading import empty_matrix
from specialized_decode.formats import Fp8, Int4, Nvfp4, Packed12
from specialized_decode.jit import compiler
from specialized_decode.kernels.experts_decode import experts_decode
from specialized_decode.kernels.projection import kernel_for
from specialized_decode.models.binding import bind
from specialized_decode.operands import ExpertWeights, Norm, SharedExpert
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import MAX_SKINNY_TOKENS, Packed, Shape, Skinny, footprints
from specialized_decode.tools.loading import load_config, random_model
from specialized_decode.tools.presets import PRESETS

from ..gpus import B200, GPUS, RTX_5070, RTX_5080, RTX_5090, SPARK
from ..kernels.test_packing import packed, scatter
from ..kernels.test_projection import make, run
from ..tensors import random, same_bits


@functools.cache
def preset_projections():
    found = {}
    for preset in PRESETS:
        (config := load_config(preset)).num_hidden_layers = 4
        with mock.patch("specialized_decode.ops.eligibility.check_device", lambda device: None):
            found |= {
                site.projection.shape: site.projection
                for site in bind(random_model(config, torch.device("meta"))).linears()
            }
    return found


def packed_tactics(shape, tokens, gpu):
    shape = dataclasses.replace(shape, packed_rows=Packed12.for_shape(shape, gpu.sms).rows)
    found = [tactic for tactic in candidates(shape, tokens, gpu) if isinstance(tactic, Packed)]
    for tactic in found:
        tactic.check(shape, tokens, gpu)
        room = footprints.most(gpu) if tactic.is_large(shape, gpu) else footprints.room(gpu, large=False)
        assert tactic.shared_bytes(shape, tokens) <= room
    return found


@pytest.mark.parametrize("gpu", [*GPUS, RTX_5070, RTX_5080, SPARK, B200], ids=lambda gpu: gpu.name)
def test_every_packed_copy_has_a_tactic_at_every_count(gpu):
    draw = draws.Random(0)
    others = [
        Shape((int(2 ** draw.uniform(0, 18)),), 8 * int(2 ** draw.uniform(0, 12)), norm=bool(i % 2))
        for i in range(200)
    ]
    cases = [
        (shape, tokens)
        for shape in (*preset_projections(), *others)
        for tokens in range(1, MAX_SKINNY_TOKENS + 1)
    ]
    assert not [(str(shape), tokens) for shape, tokens in cases if not packed_tactics(shape, tokens, gpu)]


@pytest.mark.parametrize("gpu", [RTX_5090, SPARK], ids=lambda gpu: gpu.name)
def test_the_tactics_with_few_warps_compile_without_spills(gpu):
    kernels = {
        (tactic.rows > 40, tactic.warps): kernel_for(each, 16, tactic)
        for shape, each in preset_projections().items()
        for tactic in packed_tactics(shape, 16, gpu)
        if tactic.warps < 4
    }
    assert len(kernels) >= 2
    assert all(
        " 0 bytes spill stores" in compiler.compile_with_log(kernel, gpu.arch)[1]
        for kernel in kernels.values()
    )


@pytest.mark.parametrize(
    ("tokens", "outputs", "fused"),
    [
        (16, (600, 240), {"norm": True}),
        (12, (432, 432), {"norm": True, "gated": True}),
        (16, (864,), {"residual": True}),
    ],
)
def test_the_tactics_with_few_warps_give_the_bits_of_bf16(device, monkeypatch, tokens, outputs, fused):
    gpu = dataclasses.replace(SPARK, sms=6)  # so few SMs make these weights' tiles tall
    projection = make(outputs, 576, device, **fused)
    scatter(projection, [0.0, 3e4], 2000)
    tactics = packed_tactics(projection.shape, tokens, gpu)
    assert tactics and all(tactic.warps < 4 for tactic in tactics)
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    x, residual = random(tokens, 576, device=device), random(tokens, projection.shape.width, device=device)
    for tactic in tactics:
        expected = run(x, projection, Skinny(tactic.rows, tactic.warps, 1), residual=residual, chained=True)
        assert same_bits(
            run(x, packed(projection, tactic.rows), tactic, residual=residual, chained=True), expected
        )


@pytest.mark.parametrize("gpu", [RTX_5070, RTX_5080, SPARK], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("stored_as", [Fp8(), Int4(32, True), Nvfp4()], ids=str)
def test_quantized_experts_keep_a_ring_that_overlaps(gpu, stored_as, monkeypatch):
    found, empty = [], functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
    matrix = functools.partial(empty_matrix, stored_as, device=torch.device("meta"), dtype=torch.bfloat16)
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(jit, "launch", lambda kernel, *_, **__: found.append(kernel))
    for hidden, batch in itertools.product((2048, 3584, 6144), (1, 4, 12, 16, 64)):
        shared = SharedExpert(*empty(2, 512, hidden), empty(hidden, 512), empty(1, hidden))
        routed = matrix(64 * 1024, hidden), matrix(64 * hidden, 512)
        weights = ExpertWeights(Norm(empty(hidden), 1e-6), empty(64, hidden), *routed, shared, 8, True)
        experts_decode(empty(batch, hidden), weights, empty(batch, dtype=torch.int32))
    rings = [kernel for kernel in found if kernel.stem != "router"]
    assert min(dict(kernel.constants)["kStages"] for kernel in rings) >= 2
    assert max(kernel.shared_bytes for kernel in rings) <= gpu.shared_per_block
