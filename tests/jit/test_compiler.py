"""NVRTC needs no GPU, so every template is compiled here, for every architecture."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.cache.manager import CacheManager
from specialized_decode.formats import Fp8, Int4, Nvfp4, Packed12
from specialized_decode.jit import compiler
from specialized_decode.kernels import (
    attention_long,
    drafting,
    experts_grouped,
    lora,
    packing,
    probe,
    projection,
    tokens,
)
from specialized_decode.kernels.attention_decode import attention_decode
from specialized_decode.kernels.expanding import expand
from specialized_decode.kernels.experts_decode import experts_decode
from specialized_decode.kernels.gdn_decode import gdn_decode, gdn_flush
from specialized_decode.kernels.gdn_verify import gdn_accept, gdn_snapshots, gdn_verify
from specialized_decode.kernels.host_rows import host_rows
from specialized_decode.matrices import QuantizedMatrix
from specialized_decode.models.binding import bind
from specialized_decode.operands import (
    RECENT,
    DecodeMetadata,
    ExpertWeights,
    HostBatch,
    HostGdnState,
    LowRank,
    MtpNorms,
    Norm,
    Pages,
    PrefillMetadata,
    Projection,
    RotaryTable,
    RoundMetadata,
    SharedExpert,
    UpdateBuffer,
)
from specialized_decode.planner.candidates import candidates
from specialized_decode.sampler import OutputRing
from specialized_decode.tools.loading import load_config, random_model

from ..gpus import GPUS, H100


def drafting_kernels(model):
    numbers = functools.partial(torch.empty, dtype=torch.int32, device="meta")
    rows, hidden = DecodeMetadata(*numbers(2, 4)), model.embedding[:4]
    recent, norms = hidden.new_empty(1, RECENT, hidden.shape[1]), MtpNorms(*[Norm(hidden[0], 1e-6)] * 3)
    for own in (recent, None):
        drafting.mtp_input(rows.slots, model.embedding, hidden, own, rows, norms)
    drafting.remember(hidden, recent, rows)
    drafting.tap(hidden, hidden)
    drafting.block_conv(hidden, hidden, hidden.new_empty(4, 4, 1), 4, None)
    own, ring = (
        RoundMetadata(numbers(4, 1), numbers(1, 19), numbers(3, 4)),
        OutputRing.empty(4, hidden.device),
    )
    drafting.spread(own, numbers(3, 1))
    drafting.accept(own, numbers(3, 1), ring, None, ring)


def verify_kernels(model, count, width):
    sequences = CacheManager(model.spec, model.embedding)
    rows = DecodeMetadata(*torch.empty(2, count, dtype=torch.int32, device="meta"), width)
    pending = sequences.pending(count)
    for layer, state in zip(
        model.layers, sequences.pending_states(pending) if pending else sequences.states(), strict=True
    ):
        inputs = [model.embedding.new_empty(count, n) for n in layer.mixer_in.projection.shape.outputs]
        if len(inputs) == 3:
            attention_decode(*inputs, layer.mixer, state, rows)
        else:
            gdn_verify(inputs, layer.mixer, *state, rows, inputs[3])
            gdn_accept([state.state], rows.slots, pending, rows.slots.new_empty(1, 3))


def buffered_kernels(inputs, weights, state, rows, spec):
    buffer = UpdateBuffer.empty(1, spec, state.recurrent)
    own = UpdateBuffer(*(each[0] for each in buffer))
    gdn_decode(*inputs, weights, state, rows.slots, rows.slots, inputs[3], chained=True, buffer=own)
    gdn_flush([state], rows.slots, buffer, rows.slots)


def host_kernels(model, count, gpu):
    """A step on vLLM's metadata and caches, with three drafts if the count has room for them."""
    width, like = 1 if count % 4 else 4, model.embedding
    numbers = torch.empty(3, count, dtype=torch.int64, device="meta")
    rotary = RotaryTable(like.new_empty(9, 2 * len(model.rope.frequencies)), numbers[0])
    rows = host_rows(HostBatch(*numbers[:2], numbers, width), rotary, model.spec.mixers[-1])
    for layer, state in zip(model.layers, CacheManager(model.spec, like).states(), strict=True):
        inputs = [like.new_empty(count, n) for n in layer.mixer_in.projection.shape.outputs]
        if len(inputs) == 3:
            _, heads, _, dim = state.keys.shape
            pools = like.new_empty(2, 576, heads, 2 * dim).transpose(1, 2).chunk(2, -1)
            attention_decode(*inputs, layer.mixer, Pages(*pools, state.table), rows)
        elif gpu.clusters:
            held = HostGdnState(state, rows.slots.view(-1, width), torch.empty(1))
            gdn_snapshots(inputs, layer.mixer, held, width, inputs[3])


def long_pass_kernels(model, pages):
    """Of the last layer, which attends."""
    spec, weights, segments = (
        model.spec.mixers[-1],
        model.layers[-1].mixer,
        PrefillMetadata([], pages.keys.device),
    )
    out = pages.keys.new_empty(64, spec.heads * spec.head_dim)
    attention_long.attend(out, out, pages[:2], weights, pages, segments, 2)


def lora_kernels(plain, count, gpu):
    """Those behind a stock GEMM and, for one token, each kind of candidate with the term."""
    (shape, like), x = (plain.shape, plain.weights[0]), plain.weights[0][:count]
    terms = [LowRank(like.new_empty(16, shape.inputs), like.new_empty(n, 16), 1) for n in shape.outputs]
    if len(terms) != 4:
        return set()
    adapted = dataclasses.replace(plain, low_rank=tuple(terms))
    lora.add_terms(x, adapted, [x.new_empty(count, n) for n in shape.outputs])
    kinds = {type(tactic): tactic for tactic in candidates(shape, count, gpu)[1:] if count == 1}
    return {projection.kernel_for(adapted, count, tactic) for tactic in kinds.values()}


def kernels_of_a_step(preset, counts, gpu, monkeypatch, *, every_tactic):
    """What a model of full size launches, with one or all of each kind of a projection's candidates.

    No weight is allocated.
    """
    config, found = (
        load_config(preset),
        {tokens.EMBED, tokens.scan_kernel(torch.bfloat16, 8), tokens.ADVANCE},
    )
    for dtype, draft in ((torch.bfloat16, 1), (torch.bfloat16, 8), (torch.float32, 1)):
        found.add(tokens.sample_kernel(248320, dtype, 8, draft, gpu))
    config.num_hidden_layers = 4
    monkeypatch.setattr("specialized_decode.ops.eligibility.check_device", lambda device: None)
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(jit, "launch", lambda kernel, *_, **__: found.add(kernel))
    model = bind(random_model(config, torch.device("meta")))
    found |= {packing.CHECKSUM, probe.PROBE}
    drafting_kernels(model)
    states = CacheManager(model.spec, model.embedding).states()
    if gpu.tma:
        monkeypatch.setattr(jit, "tensor_map", lambda *_: bytes(128))
        long_pass_kernels(model, states[-1])
    for count in counts:
        host_kernels(model, count, gpu)
        for width in {min(count, 16), 4} if count % 4 == 0 else {count} - {1}:
            verify_kernels(model, count, width)
        rows = DecodeMetadata(*torch.empty(2, count, dtype=torch.int32, device="meta"))
        for layer, state in zip(model.layers, states, strict=True):
            inputs = [model.embedding.new_empty(count, n) for n in layer.mixer_in.projection.shape.outputs]
            if model.spec.experts:
                experts_decode(
                    model.embedding.new_empty(count, model.spec.hidden),
                    layer.feed_forward.weights,
                    rows.slots,
                )
            if len(inputs) == 3:
                attention_decode(*inputs, layer.mixer, state, rows)
            else:
                gdn_decode(*inputs, layer.mixer, state, rows.slots, rows.slots, inputs[3], chained=True)
                if count >= 16:
                    buffered_kernels(inputs, layer.mixer, state, rows, model.spec.mixers[0])
                host_state = type(state)(state.recurrent.mT.contiguous().mT, state.conv)
                gdn_decode(*inputs, layer.mixer, host_state, rows.slots, rows.slots, inputs[3])
        for site in () if model.spec.experts else model.linears():
            copy = packing.empty_copy(
                site.projection, Packed12.for_shape(site.projection.shape, gpu.sms).rows
            )
            found |= lora_kernels(site.projection, count, gpu)
            found.add(packing.pack_kernel(site.projection.shape, copy.format.rows))
            chosen = candidates(dataclasses.replace(site.projection, packed=copy).shape, count, gpu)[1:]
            chosen = chosen if every_tactic else {type(tactic): tactic for tactic in chosen}.values()
            found |= {projection.kernel_for(site.projection, count, tactic) for tactic in chosen}
    return list(found)


def quantized_kernels(stored_as, counts, gpu, monkeypatch, *, every_tactic, dtype=torch.bfloat16):
    """For the projections of Qwen3.5-4B's GDN layers, and for experts of the 35B's sizes."""

    def matrix(outputs, inputs):
        return QuantizedMatrix(
            stored_as,
            tuple(
                empty(*each[1], dtype=getattr(torch, each.dtype))
                for each in stored_as.stored(outputs, inputs)
            ),
            dtype,
        )

    found, empty = set(), functools.partial(torch.empty, device="meta", dtype=dtype)
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(jit, "launch", lambda kernel, *_, **__: found.add(kernel))
    norm, shared = (
        Norm(empty(2560), 1e-6, True),
        SharedExpert(*empty(2, 512, 2048), empty(2048, 512), empty(1, 2048)),
    )
    experts = ExpertWeights(
        Norm(empty(2048), 1e-6), empty(256, 2048), matrix(2**18, 2048), matrix(2**19, 512), shared, 8, True
    )
    sites = [
        Projection((matrix(8192, 2560), matrix(4096, 2560), *empty(2, 32, 2560)), (None,) * 4, norm),
        Projection((matrix(9216, 2560),) * 2, (None,) * 2, norm, gated=True),
        Projection((matrix(2560, 9216),), (None,), residual=True),
    ]
    expand(sites[2].weights[0], dtype)
    order, bounds = empty(2**15, dtype=torch.int64), empty(257, dtype=torch.int32)
    experts_grouped.multiply(empty(2**12, 2048), experts.gate_up, order, bounds, gated=True)
    for count in counts:
        experts_decode(empty(count, 2048), experts, empty(count, dtype=torch.int32))
        for site in sites:
            chosen = candidates(site.shape, count, gpu)[1:]
            assert chosen, f"{site.shape} has no tactic at {count} tokens"
            chosen = chosen if every_tactic else {type(tactic): tactic for tactic in chosen}.values()
            found |= {projection.kernel_for(site, count, tactic) for tactic in chosen}
    return list(found)


def compile_each(kernels, gpu):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [
            log for _, log in pool.map(lambda kernel: compiler.compile_with_log(kernel, gpu.arch), kernels)
        ]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_every_template_compiles_and_fits(gpu, monkeypatch):
    kernels = kernels_of_a_step("qwen3.5-4b", [1, 64], gpu, monkeypatch, every_tactic=False)
    kernels += kernels_of_a_step("qwen3.5-35b-a3b", [1, 16, 64], gpu, monkeypatch, every_tactic=False)
    for stored_as, count, dtype in (
        (Fp8(), 64, torch.bfloat16),
        (Int4(32, True), 16, torch.float16),
        (Nvfp4(), 1, torch.bfloat16),
    ):
        kernels += quantized_kernels(stored_as, [count], gpu, monkeypatch, every_tactic=False, dtype=dtype)
    stems = {path.stem for path in compiler.source_folder().rglob("*.cu")}
    assert {kernel.stem for kernel in kernels} == (
        stems if gpu.tma else stems - {"stream", "wide", "mixed", "mixed_wide", "attention_prefill"}
    )
    assert all(
        kernel.shared_bytes <= gpu.shared_per_block and (gpu.clusters or kernel.cluster == 1)
        for kernel in kernels
    )
    assert not [log for log in compile_each(kernels, gpu) if "warning" in log]


@pytest.mark.parametrize(
    ("preset", "counts"),
    [
        ("qwen3.5-4b", [1, 16, 64]),
        ("qwen3.5-27b", [1]),
        ("qwen3.5-0.8b", [8, 32]),
        ("qwen3-8b", [2, 8]),
        ("llama-3.2-1b", [4]),
        ("qwen3.5-35b-a3b", [1, 8, 64]),
    ],
)
def test_no_candidate_spills_on_sm_90(preset, counts, monkeypatch):
    assert_no_spills(kernels_of_a_step(preset, counts, H100, monkeypatch, every_tactic=True))


@pytest.mark.parametrize(
    ("stored_as", "counts"), [(Fp8(), [1, 32]), (Int4(), [8, 64]), (Nvfp4(), [16])], ids=str
)
def test_no_quantized_candidate_spills_on_sm_90(stored_as, counts, monkeypatch):
    assert_no_spills(quantized_kernels(stored_as, counts, H100, monkeypatch, every_tactic=True))


def assert_no_spills(kernels):
    """The mixed-input kernels may put aside a few values, mostly their epilogue's. Those with fewer warps,
    and so more registers, measure slower.
    """
    frames = [int(re.search(r"(\d+) bytes stack frame", log)[1]) for log in compile_each(kernels, H100)]
    used = zip(kernels, frames, strict=True)
    assert not [(kernel, size) for kernel, size in used if size > 80 * kernel.stem.startswith("mixed")]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
def test_the_triton_kernels_compile_and_fit(gpu):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.jit.compile_triton", gpu.arch], env=environment, check=True)


def test_the_cache_serves_a_whole_cubin_and_replaces_a_damaged_one(empty_cache, monkeypatch):
    compiled, compile_with_log = [], compiler.compile_with_log

    def cubin_of(*args):
        monkeypatch.setattr(compiler, "_cubins", {})  # as in a new process
        return compiler.cubin_of(*args)

    monkeypatch.setattr(
        compiler, "compile_with_log", lambda *args: compiled.append(args) or compile_with_log(*args)
    )
    cubin = cubin_of(tokens.EMBED, "sm_90")
    assert cubin.startswith(b"\x7fELF") and cubin_of(tokens.EMBED, "sm_90") == cubin and len(compiled) == 1
    (entry,) = (empty_cache / "cubins").iterdir()
    for damaged in (b"", entry.read_bytes()[:-9], entry.read_bytes()[:-1] + b"!"):
        entry.write_bytes(damaged)
        assert cubin_of(tokens.EMBED, "sm_90") == cubin
    monkeypatch.setattr(compiler, "source_digest", lambda *names: "edited")
    cubin_of(tokens.EMBED, "sm_90")
    assert len(compiled) == 5


@pytest.mark.parametrize("helpers", ["work", "also print", "cannot start", "die", "have another NVRTC"])
def test_helper_processes_give_the_same_cubins_or_are_done_without(
    empty_cache, monkeypatch, tmp_path, helpers
):
    kernels = [dataclasses.replace(tokens.EMBED, threads=32 * n) for n in range(1, 17)]
    broken, here, compile_with_log = jit.Kernel("embed", 256, 0, 8, ()), [], compiler.compile_with_log
    expected = [compile_with_log(kernel, "sm_90")[0] for kernel in kernels]
    monkeypatch.setattr(
        compiler, "compile_with_log", lambda *args: here.append(args[0]) or compile_with_log(*args)
    )
    monkeypatch.setattr(compiler, "_cubins", {}), monkeypatch.setattr(os, "cpu_count", lambda: 2)
    if helpers == "also print":
        (tmp_path / "sitecustomize.py").write_text("print('hello\\nand', end=' ')")
        monkeypatch.syspath_prepend(tmp_path)
    elif helpers == "cannot start":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    elif helpers == "die":
        monkeypatch.setattr(compiler.nvrtc, "__file__", os.devnull)
    elif helpers == "have another NVRTC":
        jit.nvrtc_version(), monkeypatch.setattr(compiler.nvrtc, "version", lambda: "1.0")
    jit.compile_all([*kernels, broken], "sm_90")
    assert (set(kernels) <= set(here)) == (helpers not in ("work", "also print")) and len(
        list((empty_cache / "cubins").iterdir())
    ) == 16
    assert [compiler.cubin_of(kernel, "sm_90") for kernel in kernels] == expected
    with pytest.raises(sd.KernelError, match="lays Params out differently"):
        compiler.cubin_of(broken, "sm_90")


def test_params_that_the_launcher_lays_out_differently_do_not_compile():
    with pytest.raises(sd.KernelError, match="lays Params out differently"):
        compiler.compile_with_log(jit.Kernel("embed", 256, 0, 8, ()), "sm_90")
