"""Launches the kernels of csrc/drafting."""

import ctypes

from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..operands import ROUND_STOPS, DecodeMetadata, MtpNorms, RoundMetadata
from ..sampler import NO_TOKEN, NOT_TAKEN, Mark, OutputRing, Sampler
from ._launching import address, describe, fields

_THREADS = 256


class _InputParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "tokens slots positions table states recent"),
        *fields(ctypes.c_void_p, "embedding_norm final_norm state_norm out"),
        *fields(ctypes.c_float, "eps final_eps"),
    )


class _RememberParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "slots positions states recent"), *fields(ctypes.c_int, "hidden"))


class _TapParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "hidden out"), *fields(ctypes.c_int, "width out_stride"))


class _ConvParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "x base dynamic residual out"),
        *fields(ctypes.c_int, "features group taps width dynamic_stride"),
    )


class _Round(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "tokens slots positions turns limits drafts"),
        *fields(ctypes.c_void_p, "row_tokens row_slots row_positions"),
        *fields(ctypes.c_int, "depth width"),
    )


class _AcceptParams(ctypes.Structure):
    _fields_ = (
        *fields(_Round, "round"),
        *fields(ctypes.c_void_p, "choices logprobs marked marks accepted output_ring logprob_ring"),
        *fields(ctypes.c_int, "marked_stride vocabulary ring_depth"),
    )


def mtp_input(
    tokens: Tensor | None,
    table: Tensor,
    states: Tensor | None,
    recent: Tensor | None,
    rows: DecodeMetadata,
    norms: MtpNorms,
) -> Tensor:
    """[rows, 2 * hidden]. With `recent`, a row takes the state of the position before its own: from `states`,
    if the row before holds that. Without, it takes its own of `states`. Without `tokens`, `table` has each
    row's embedding.
    """
    out = table.new_empty(len(rows.slots), 2 * table.shape[1])
    kernel = describe(
        "mtp_input",
        _InputParams,
        threads=_THREADS,
        shared_bytes=2 * 4 * _THREADS // 32,
        dtype=table.dtype,
        kHidden=table.shape[1],
        kFollows=recent is not None,
        kRecent=1 if recent is None else recent.shape[1],
    )
    weights = (each.weight if each else None for each in norms)
    tensors = tokens, rows.slots, rows.positions, table, states, recent, *weights, out
    params = _InputParams(*map(address, tensors), norms.state.eps, (norms.final or norms.state).eps)
    jit.launch(kernel, params, (len(out), 2), table.device)
    return out


def remember(states: Tensor, recent: Tensor, rows: DecodeMetadata) -> None:
    """Writes each row to `recent[slot, position % its length]`. A slot's rows are neighbours."""
    kernel = describe("remember", _RememberParams, threads=_THREADS, kRecent=recent.shape[1])
    params = _RememberParams(*map(address, (rows.slots, rows.positions, states, recent)), states.shape[1])
    jit.launch(kernel, params, (len(states),), states.device)


def tap(hidden: Tensor, out: Tensor) -> None:
    """A copy that does not end the chain of kernels."""
    params = _TapParams(address(hidden), address(out), hidden.shape[1], out.stride(0))
    jit.launch(describe("tap", _TapParams, threads=_THREADS), params, (len(hidden),), hidden.device)


def block_conv(x: Tensor, base: Tensor, dynamic: Tensor, width: int, residual: Tensor | None) -> Tensor:
    """Along each `width` rows of `x`. `base` is [taps, features], and `dynamic` [rows, taps, groups]."""
    out, (taps, features) = x.new_empty(x.shape), base.shape
    sizes = features, features // dynamic.shape[2], taps, width, dynamic.stride(0)
    params = _ConvParams(*map(address, (x, base, dynamic, residual, out)), *sizes)
    kernel = describe("block_conv", _ConvParams, threads=_THREADS, dtype=x.dtype)
    jit.launch(kernel, params, (len(x), ceil_div(features, _THREADS)), x.device)
    return out


def _round(own: RoundMetadata, drafts: Tensor) -> _Round:
    tensors = *own.sequences, own.limits, drafts, *own.rows
    return _Round(*map(address, tensors), len(drafts), own.width)


def spread(own: RoundMetadata, drafts: Tensor) -> None:
    """Fills the rows of the verify step. `drafts` are [depth, sequences]."""
    kernel = describe("round_spread", _Round, threads=32, kStops=ROUND_STOPS, kNoToken=NO_TOKEN)
    jit.launch(kernel, _round(own, drafts), (len(own.limits),), drafts.device)


def accept(
    own: RoundMetadata, drafts: Tensor, choices: OutputRing, sampler: Sampler | None, ring: OutputRing
) -> Tensor:
    """Hands out the `choices` that each sequence takes, and advances it. Gives an `Accepted` for each."""
    kernel = describe(
        "round_accept",
        _AcceptParams,
        threads=32,
        kStops=ROUND_STOPS,
        kNoToken=NO_TOKEN,
        kNotTaken=NOT_TAKEN,
        kCounted=int(Mark.COUNTED),
        kLogprobs=ring.logprobs.shape[2],
    )
    accepted = drafts.new_empty(len(own.limits), 3)
    marked, marks = (sampler.marked, sampler.marks) if sampler else (None, None)
    sizes = (sampler.marked.stride(0), sampler.marks.shape[1]) if sampler else (0, 0)
    tensors = *choices, marked, marks, accepted, *ring
    params = _AcceptParams(_round(own, drafts), *map(address, tensors), *sizes, len(ring.tokens))
    jit.launch(kernel, params, (len(accepted),), drafts.device)
    return accepted
