"""The two ends of a planned step: the kernels of csrc/sampling."""

import ctypes

from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..operands import CANDIDATES, NO_TOKEN, DecodeMetadata, Mark, Sampler
from ._launching import address, describe, fields, is_aligned

_THREADS = 256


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
        *fields(ctypes.c_void_p, "logits settings seeds marks tokens slots positions output_ring"),
        *fields(ctypes.c_int64, "stride"),
        *fields(ctypes.c_int, "vocabulary ring_depth"),
    )


EMBED = describe("embed", _EmbedParams, threads=_THREADS)
SCANS = {width: describe("greedy_scan", _ScanParams, threads=_THREADS, kWidth=width) for width in (1, 8)}
ADVANCE = describe("greedy_advance", _AdvanceParams, threads=32)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    out = table.new_empty(len(tokens), table.shape[1])
    params = _EmbedParams(address(tokens), address(table), address(out), table.shape[1])
    jit.launch(EMBED, params, (len(tokens),), table.device, overlap=False)
    return out


def _load_width(logits: Tensor) -> int:
    return 8 if logits.shape[1] % 8 == 0 and is_aligned(logits, 8) else 1


def partial_argmax(logits: Tensor, candidates: Tensor) -> None:
    """Raises each row's `candidates`, which start as zeros, so that the best of them is its argmax."""
    rows, vocabulary = logits.shape
    params = _ScanParams(address(logits), address(candidates), logits.stride(0), vocabulary)
    jit.launch(SCANS[_load_width(logits)], params, (CANDIDATES, rows), logits.device)


def advance_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, output_ring: Tensor) -> None:
    """Each row's best goes to `tokens` and to `output_ring[position % len(output_ring), row]`.

    Then `positions` move on, and `candidates` are cleared.
    """
    params = _AdvanceParams(*map(address, (candidates, tokens, positions, output_ring)), len(output_ring))
    jit.launch(ADVANCE, params, (len(tokens),), tokens.device)


def sample_kernel(vocabulary: int, width: int) -> jit.Kernel:
    threads = min(1024, 32 * ceil_div(vocabulary, 256))
    marks = {
        "kSeen": int(Mark.SEEN),
        "kBanned": int(Mark.BANNED),
        "kStops": int(Mark.STOPS),
        "kNoToken": NO_TOKEN,
    }
    return describe(
        "sample",
        _SampleParams,
        threads=threads,
        shared_bytes=512 + 12 * threads,
        cluster=1,
        cutlass=False,
        kWidth=width,
        **marks,
    )


def advance_sampled(
    logits: Tensor, sampler: Sampler, tokens: Tensor, rows: DecodeMetadata, output_ring: Tensor
) -> None:
    """As `advance_greedy`, but it skips padding, marks the token as seen, and turns a row that draws a stop
    token into padding.
    """
    vocabulary = logits.shape[1]
    tensors = (
        logits,
        sampler.settings,
        sampler.seeds,
        sampler.marks,
        tokens,
        rows.slots,
        rows.positions,
        output_ring,
    )
    params = _SampleParams(*map(address, tensors), logits.stride(0), vocabulary, len(output_ring))
    jit.launch(sample_kernel(vocabulary, _load_width(logits)), params, (len(tokens),), tokens.device)
