"""Compiles the Triton kernels for an architecture without a GPU, and checks that a new length compiles
nothing.

It runs as a process of its own, because Triton either interprets or compiles for as long as it is loaded.
"""

import dataclasses
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specialized_decode.kernels import attention_prefill, experts_prefill, gdn_prefill, glue
from specialized_decode.operands import Norm, PrefillMetadata, Segment

from ..gpus import GPUS
from ..kernels import test_attention, test_experts
from ..kernels.gdn_cases import SHIPPED, make_case

(gpu,) = (each for each in GPUS if each.arch == sys.argv[1])
target, compiled = GPUTarget("cuda", int(gpu.arch[3:]), 32), {}
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)


def compile_only(function, grid):
    def call(*args, **options):
        kernel = function.run(*args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    return call


triton.JITFunction.__getitem__ = compile_only
experts_prefill._unrounded = lambda x, weight: x.float() @ weight.float().T  # a CPU has no such GEMM
counts = []
for lengths in ([1], [5, 5, 5], [64, 3], [1111, 16, 7, 1]):
    segments = PrefillMetadata(
        [Segment(sum(lengths[:i]), n, 0, i, -1 if i == 2 else i) for i, n in enumerate(lengths)],
        torch.device("cpu"),
    )
    case = make_case(SHIPPED, sum(lengths), "cpu")
    inputs = [x.clone(memory_format=torch.contiguous_format) for x in case.inputs]
    out = gdn_prefill.gdn_prefill(*inputs, case.weights, case.state, segments)
    glue.silu_multiply(glue.rms_norm(out, Norm(out[0], 1e-6, True)), out)
    for family in (test_attention.QWEN3_5, test_attention.QWEN3, test_attention.SMOLLM2):
        qkv, weights, pages = test_attention.make(family, sum(lengths), lengths, "cpu")
        attention_prefill.attention_prefill(*qkv, weights, pages, segments)
    attention_prefill.attention_prefill(*qkv, dataclasses.replace(weights, window=100), pages, segments)
    experts = test_experts.make((256, 9, 2, 128, 128, True), "cpu")
    experts_prefill.experts_prefill(torch.zeros(sum(lengths), 256, dtype=torch.bfloat16), experts)
    counts.append(len(compiled))

shared = [(kernel.name, kernel.metadata.shared) for kernel in compiled.values()]
assert counts[0] >= 9 and set(counts[1:]) == {counts[0] + 1}, (
    counts
)  # the scan has a second form, for many segments
assert all(size <= gpu.shared_per_block for _, size in shared), shared
