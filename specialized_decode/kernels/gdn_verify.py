"""Launches csrc/gdn/gdn_verify.cu and csrc/gdn/gdn_accept.cu."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import jit
from ..errors import UnsupportedError
from ..operands import (
    FIRST_HOST_SLOT,
    MAX_WIDTH,
    DecodeMetadata,
    GdnState,
    GdnWeights,
    HostGdnState,
    PendingUpdate,
)
from . import gdn_decode
from ._launching import address, describe, fields, is_aligned


class _VerifyParams(ctypes.Structure):
    _fields_ = (
        *fields(gdn_decode.Operands, "operands"),
        *fields(ctypes.c_void_p, "steps inputs accepted"),
        *fields(ctypes.c_int64, "slots_stride"),
    )


class _AcceptParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "layers steps inputs accepted"), *fields(ctypes.c_int, "rows"))


def gdn_verify(
    inputs: Sequence[Tensor],
    weights: GdnWeights,
    state: GdnState,
    pending: PendingUpdate,
    rows: DecodeMetadata,
    out: Tensor,
) -> None:
    """`inputs` are qkv, a, b and z, as `gdn_decode` takes them. The state stays as it is."""
    qkv, a, b, z = inputs
    operands = gdn_decode.operands_of(qkv, a, b, z, weights, state, rows.slots, rows.slots, out)
    _verify(_VerifyParams(operands, *map(address, pending)), weights, state, rows.slots, rows.width, out)


def check_snapshots(held: HostGdnState, weights: GdnWeights, width: int, gpu: jit.Gpu) -> None:
    """Checks that `gdn_snapshots` takes this state."""
    (recurrent, conv), taps = held.state, weights.conv_weight
    assert conv is not None and taps is not None
    _, heads, value_dim, key_dim = recurrent.shape
    group = heads * 2 * key_dim // (len(taps) - heads * value_dim)
    if group > (gdn_decode.MAX_CLUSTER if gpu.clusters else 1):
        raise UnsupportedError(f"its verify step needs clusters of {group} blocks, which this GPU lacks")
    if not is_aligned(recurrent, 4) or conv.shape[2] < taps.shape[1] - 2 + width:
        raise UnsupportedError("its GDN state does not lie as a verify step takes it")


def gdn_snapshots(
    inputs: Sequence[Tensor], weights: GdnWeights, held: HostGdnState, width: int, out: Tensor
) -> None:
    """A verify step on a host's state, which it leaves as `HostGdnState` says."""
    (qkv, a, b, z), state, slots = inputs, held.for_one_token(weights), held.slots
    operands = gdn_decode.operands_of(qkv, a, b, z, weights, state, slots, slots, out)
    operands.first_slot = FIRST_HOST_SLOT
    params = _VerifyParams(operands, None, None, address(held.accepted), slots.stride(0))
    _verify(params, weights, state, slots, width, out)


def _verify(
    params: _VerifyParams, weights: GdnWeights, state: GdnState, slots: Tensor, tokens: int, out: Tensor
) -> None:
    gpu, (_, heads, value_dim, key_dim) = jit.gpu_of(out.device), state.recurrent.shape
    blocks, group = len(out) // tokens * heads, heads // params.operands.key_heads
    snapshots = params.accepted is not None
    together = group if snapshots else 1
    splits = gdn_decode.splits_of(blocks, together, value_dim, gpu) if gpu.clusters else 1
    columns = value_dim // splits
    held = next((n for n in (1, 2) if columns <= 32 * n), 4)
    threads, width = columns // held * 8, 4 if key_dim % 32 == 0 else 1
    kernel = describe(
        "gdn_verify",
        _VerifyParams,
        threads=threads,
        shared_bytes=4 * tokens * (2 * key_dim + 2 * columns + 5 + splits) + 12,
        cluster=together * splits,
        kTokens=tokens,
        kSnapshots=snapshots,
        kGroup=group,
        kSplits=splits,
        kHeld=held,
        kWidth=width,
        kRun=width,
        kKeyMajor=False,
        **gdn_decode.shared_constants(weights, state, out.dtype, slots.dtype, True),
    )
    jit.launch(kernel, params, (blocks * splits,), out.device)


def pools_of(states: Sequence[GdnState]) -> Tensor:
    """The addresses that `gdn_accept` and `gdn_flush` take. They are void once a pool moves."""
    return torch.tensor(
        [[address(pool) for pool in state] for state in states], device=states[0].recurrent.device
    )


def gdn_accept(states: Sequence[GdnState], pools: Tensor, pending: PendingUpdate, accepted: Tensor) -> None:
    """`pending` has one for each of the `states`, stacked. Each row of `accepted` is an `Accepted`."""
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
        **sizes,
    )
    params = _AcceptParams(*map(address, (pools, *pending, accepted)), pending.steps.shape[1])
    grid = heads * value_dim // rows, len(states), len(accepted)
    jit.launch(kernel, params, grid, pools.device, overlap=False)
