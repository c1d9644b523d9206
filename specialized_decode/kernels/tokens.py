"""The two ends of a planned step: the kernels of csrc/sampling."""

import ctypes
import functools

import torch
from torch import Tensor

from .. import jit, limits
from .._arithmetic import ceil_div
from ..operands import CANDIDATES, DecodeMetadata
from ..sampler import BIASES, NO_TOKEN, Mark, OutputRing, Sampler
from ._launching import address, describe, fields, is_aligned

_THREADS = 256
_CLUSTER = 8  # a row's passes are bound by one SM's arithmetic


class _EmbedParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "tokens table out"), *fields(ctypes.c_int, "hidden"))


class _ScanParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "logits candidates"),
        *fields(ctypes.c_int64, "stride"),
        *fields(ctypes.c_int, "vocabulary"),
    )


class _AdvanceParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "candidates tokens positions output_ring"),
        *fields(ctypes.c_int, "ring_depth"),
    )


class _SampleParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "logits sampling marks biases masks"),
        *fields(ctypes.c_void_p, "tokens slots positions output_ring logprob_ring"),
        *fields(ctypes.c_int64, "stride"),
        *fields(ctypes.c_int, "vocabulary ring_depth"),
    )


EMBED = describe("embed", _EmbedParams, threads=_THREADS)
ADVANCE = describe("greedy_advance", _AdvanceParams, threads=32)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    out = table.new_empty(len(tokens), table.shape[1])
    params = _EmbedParams(address(tokens), address(table), address(out), table.shape[1])
    jit.launch(EMBED, params, (len(tokens),), table.device, overlap=False)
    return out


def _load_width(logits: Tensor) -> int:
    return 8 if logits.shape[1] % 8 == 0 and is_aligned(logits, 8) else 1


@functools.cache
def scan_kernel(dtype: torch.dtype, width: int) -> jit.Kernel:
    return describe("greedy_scan", _ScanParams, threads=_THREADS, dtype=dtype, kWidth=width)


def partial_argmax(logits: Tensor, candidates: Tensor) -> None:
    """Raises each row's `candidates`, which start as zeros, so that the best of them is its argmax."""
    rows, vocabulary = logits.shape
    params = _ScanParams(address(logits), address(candidates), logits.stride(0), vocabulary)
    jit.launch(scan_kernel(logits.dtype, _load_width(logits)), params, (CANDIDATES, rows), logits.device)


def advance_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, output_ring: Tensor) -> None:
    """Each row's best goes to `tokens` and to `output_ring[position % len(output_ring), row]`.

    Then `positions` move on, and `candidates` are cleared.
    """
    params = _AdvanceParams(*map(address, (candidates, tokens, positions, output_ring)), len(output_ring))
    jit.launch(ADVANCE, params, (len(tokens),), tokens.device)


@functools.cache
def sample_kernel(
    vocabulary: int, dtype: torch.dtype, width: int, draft: int, gpu: jit.Gpu, guesses: bool = False
) -> jit.Kernel:
    cluster = _CLUSTER if gpu.clusters and vocabulary > 8192 else 1
    threads = min(512 if cluster > 1 else 1024, 32 * ceil_div(vocabulary, 256 * cluster))
    return describe(
        "sample",
        _SampleParams,
        threads=threads,
        shared_bytes=512 + 12 * threads,
        cluster=cluster,
        Logit=dtype,
        kCluster=cluster,
        kWidth=width,
        kDraft=draft,
        kGuesses=guesses,
        kInPrompt=int(Mark.IN_PROMPT),
        kStops=int(Mark.STOPS),
        kBiased=int(Mark.BIASED),
        kCounted=int(Mark.COUNTED),
        kBiases=BIASES,
        kNoToken=NO_TOKEN,
        kTopLogprobs=limits.TOP_LOGPROBS.most,
    )


def advance_sampled(
    logits: Tensor,
    sampler: Sampler,
    tokens: Tensor,
    rows: DecodeMetadata,
    ring: OutputRing,
    guesses: bool = False,
) -> None:
    """Draws each row's token by its slot's parameters, and then does as `advance_greedy`.

    Padding is skipped. A drafter's `guesses` are not counted as generated.
    """
    vocabulary, gpu = logits.shape[1], jit.gpu_of(logits.device)
    kernel = sample_kernel(vocabulary, logits.dtype, _load_width(logits), rows.width, gpu, guesses)
    tensors = (
        logits,
        sampler.params,
        sampler.marks,
        sampler.biases,
        sampler.masks,
        tokens,
        rows.slots,
        rows.positions,
        *ring,
    )
    params = _SampleParams(*map(address, tensors), logits.stride(0), vocabulary, len(ring.tokens))
    jit.launch(kernel, params, (len(tokens) * kernel.cluster,), tokens.device)
