"""Launches csrc/gdn/gdn_verify.cu and csrc/gdn/gdn_accept.cu."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import jit
from ..operands import MAX_WIDTH, Accepted, DecodeMetadata, GdnState, GdnWeights, PendingUpdate
from . import gdn_decode
from ._launching import address, describe, fields

_MAX_SEQUENCES = 32  # of one launch


class _VerifyParams(ctypes.Structure):
    _fields_ = (*fields(gdn_decode.Operands, "operands"), *fields(ctypes.c_void_p, "steps inputs"))


class _AcceptParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "layers steps inputs"),
        *fields(ctypes.c_int, "rows"),
        *fields(ctypes.c_int * _MAX_SEQUENCES, "slots first_rows counts"),
    )


def gdn_verify(
    inputs: Sequence[Tensor],
    weights: GdnWeights,
    state: GdnState,
    pending: PendingUpdate,
    rows: DecodeMetadata,
    out: Tensor,
) -> None:
    """`inputs` are qkv, a, b and z, as `gdn_decode` takes them. The state stays as it is."""
    gpu, (_, heads, value_dim, key_dim) = jit.gpu_of(out.device), state.recurrent.shape
    qkv, a, b, z = inputs
    operands, blocks = (
        gdn_decode.operands_of(qkv, a, b, z, weights, state, rows.slots, rows.slots, out),
        len(out) // rows.width * heads,
    )
    splits = gdn_decode.splits_of(blocks, 1, value_dim, gpu) if gpu.clusters else 1
    columns = value_dim // splits
    held = next((n for n in (1, 2) if columns <= 32 * n), 4)
    threads, width = columns // held * 8, 4 if key_dim % 32 == 0 else 1
    kernel = describe(
        "gdn_verify",
        _VerifyParams,
        threads=threads,
        shared_bytes=4 * rows.width * (2 * key_dim + 2 * columns + 5 + splits) + 12,
        cluster=splits,
        kTokens=rows.width,
        kGroup=heads // operands.key_heads,
        kSplits=splits,
        kHeld=held,
        kWidth=width,
        kRun=width,
        kKeyMajor=False,
        **gdn_decode.shared_constants(weights, state, out.dtype, rows.slots.dtype, True),
    )
    jit.launch(kernel, _VerifyParams(operands, *map(address, pending)), (blocks * splits,), out.device)


def pools_of(states: Sequence[GdnState]) -> Tensor:
    """The addresses that `gdn_accept` takes. They are void once a pool moves."""
    return torch.tensor(
        [[address(pool) for pool in state] for state in states], device=states[0].recurrent.device
    )


def gdn_accept(
    states: Sequence[GdnState], pools: Tensor, pending: PendingUpdate, accepted: Sequence[Accepted]
) -> None:
    """`pending` has one for each of the `states`, stacked."""
    recurrent, conv = states[0]
    assert conv is not None
    (_, heads, value_dim, key_dim), (_, channels, history) = recurrent.shape, conv.shape
    rows = math.gcd(value_dim, 32)
    sizes = {
        "kHeads": heads,
        "kKeyDim": key_dim,
        "kValueDim": value_dim,
        "kChannels": channels,
        "kHistory": history,
    }
    kernel = describe(
        "gdn_accept",
        _AcceptParams,
        threads=256,
        shared_bytes=4 * MAX_WIDTH * (key_dim + rows + 4),
        cluster=1,
        arch_specific=False,
        dtype=conv.dtype,
        kRows=rows,
        kMaxSequences=_MAX_SEQUENCES,
        **sizes,
    )
    for start in range(0, len(accepted), _MAX_SEQUENCES):
        some = accepted[start : start + _MAX_SEQUENCES]
        params = _AcceptParams(
            address(pools), *map(address, pending), pending.steps.shape[1], *zip(*some, strict=True)
        )
        jit.launch(
            kernel, params, (heads * value_dim // rows, len(states), len(some)), pools.device, overlap=False
        )
