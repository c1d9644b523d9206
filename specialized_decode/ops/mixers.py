"""The token mixers of our own step: one token a sequence (`DecodeMetadata`), or packed tokens of any length
(`PrefillMetadata`).
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import jit
from ..errors import InputError
from ..kernels import attention_decode, attention_prefill, gdn_decode, gdn_prefill, gdn_verify, host_rows
from ..operands import (
    BUFFERED,
    FIRST_HOST_SLOT,
    AttentionWeights,
    BufferedState,
    DecodeMetadata,
    GdnState,
    GdnWeights,
    HostBatch,
    HostGdnState,
    Pages,
    PendingState,
    PendingUpdate,
    PrefillMetadata,
    RotaryTable,
    State,
    UpdateBuffer,
)
from ..reference import attention_decode as plain_attention_decode
from ..reference import attention_prefill as plain_attention_prefill
from ..reference import gdn_buffered as plain_gdn_buffered
from ..reference import gdn_decode as plain_gdn_decode
from ..reference import gdn_prefill as plain_gdn_prefill
from ..reference import gdn_verify as plain_gdn_verify
from ..reference import host_rows as plain_host_rows
from ..spec import AttentionSpec, GdnSpec, ModelSpec


def check_mixer(spec: AttentionSpec | GdnSpec) -> None:
    """Checks that the decode kernels take heads of this size."""
    if isinstance(spec, GdnSpec):
        gdn_decode.check_head_dims(spec.key_dim, spec.value_dim)
    else:
        attention_decode.check_head_dim(spec.head_dim)


def rows_of_host(batch: HostBatch, rotary: RotaryTable, spec: ModelSpec) -> DecodeMetadata:
    if not batch.places.is_cuda:
        return plain_host_rows.host_rows(batch, rotary)
    attention = next(each for each in spec.mixers if isinstance(each, AttentionSpec))
    return host_rows.host_rows(batch, rotary, attention)


def state_bytes(state: State, rows: int, context: int | None) -> int | None:
    """What one token a row moves: GDN state in and out, or the keys and values of a context that may be
    unknown.
    """
    if isinstance(state, BufferedState):  # in the mean, and each update is written once
        recurrent, conv = (0 if pool is None else pool[0].nbytes for pool in state.state)
        updates = state.buffer.updates[0].nbytes * (BUFFERED + 3) // (2 * BUFFERED + 2)
        return rows * (recurrent + recurrent // (BUFFERED + 1) + 2 * conv + updates)
    if isinstance(state, PendingState):
        return rows * sum(pool[0].nbytes for pool in state.state if pool is not None)
    if isinstance(state, HostGdnState):
        written = state.slots.shape[1] if state.slots.dim() > 1 else 1
        return (1 + written) * rows * state.state.recurrent[0].nbytes
    if isinstance(state, GdnState):
        return 2 * rows * sum(pool[0].nbytes for pool in state if pool is not None)
    return context and rows * context * 2 * state.keys[0, :, 0].nbytes


def mix(
    inputs: tuple[Tensor, ...],
    weights: AttentionWeights | GdnWeights,
    state: State,
    batch: DecodeMetadata | PrefillMetadata,
    *,
    plain: bool = False,
) -> Tensor:
    """Runs a layer's mixer.

    `inputs` are q, k, v for attention and qkv, a, b, z for GDN, or qkvz and ba where those are interleaved.

    `plain` asks for the reference, which a CPU gets anyway.
    """
    if isinstance(batch, PrefillMetadata) and batch.length > len(inputs[0]):
        raise InputError(f"the segments hold {batch.length} tokens, but the input only {len(inputs[0])}")
    fused = inputs[0].is_cuda and not plain
    if isinstance(weights, GdnWeights):
        assert not isinstance(state, Pages)
        return _gdn(inputs, weights, state, batch, fused)
    assert isinstance(state, Pages)
    q, k, v = inputs
    if isinstance(batch, PrefillMetadata):
        return (attention_prefill if fused else plain_attention_prefill).attention_prefill(
            q, k, v, weights, state, batch
        )
    return (attention_decode if fused else plain_attention_decode).attention_decode(
        q, k, v, weights, state, batch
    )


def _by_key_head(qkvz: Tensor, ba: Tensor, state: GdnState) -> tuple[Tensor, ...]:
    """q, k, v, z, b and a, each [tokens, key heads, its width]."""
    _, value_heads, value_dim, key_dim = state.recurrent.shape
    key_heads = (qkvz.shape[1] // 2 - value_heads * value_dim) // key_dim
    values = value_heads // key_heads * value_dim
    qkvz, ba = qkvz.unflatten(1, (key_heads, -1)), ba.unflatten(1, (key_heads, -1))
    return (*qkvz.split([key_dim, key_dim, values, values], dim=2), *ba.chunk(2, dim=2))


def _separated(qkvz: Tensor, ba: Tensor, state: GdnState) -> tuple[Tensor, ...]:
    """Interleaved inputs as qkv, a, b and z."""
    q, k, v, z, b, a = (each.flatten(1) for each in _by_key_head(qkvz, ba, state))
    return torch.cat([q, k, v], dim=1), a, b, z


def _in_place(qkvz: Tensor, ba: Tensor, state: GdnState) -> tuple[Tensor, ...]:
    """For the decode kernels, which step from one key head to the next themselves."""
    *_, z, b, a = _by_key_head(qkvz, ba, state)
    return qkvz, a[:, 0], b[:, 0], z[:, 0]


def _gdn(
    inputs: tuple[Tensor, ...],
    weights: GdnWeights,
    held: GdnState | BufferedState | PendingState | HostGdnState,
    batch: DecodeMetadata | PrefillMetadata,
    fused: bool,
) -> Tensor:
    state = held if isinstance(held, GdnState) else held.state
    if weights.interleaved:
        inputs = (_in_place if fused and isinstance(batch, DecodeMetadata) else _separated)(
            inputs[0], inputs[1], state
        )
    qkv, a, b, z = inputs
    if isinstance(batch, PrefillMetadata):
        return (gdn_prefill if fused else plain_gdn_prefill).gdn_prefill(qkv, a, b, z, weights, state, batch)
    out = z.new_empty(len(z), state.recurrent.shape[1] * state.recurrent.shape[2])
    verifying = gdn_verify if fused else plain_gdn_verify
    if isinstance(held, PendingState):
        verifying.gdn_verify(inputs, weights, state, held.pending, batch, out)
    elif isinstance(held, HostGdnState) and held.accepted is not None:
        verifying.gdn_snapshots(inputs, weights, held, batch.width, out)
    elif isinstance(held, BufferedState) and not fused:
        plain_gdn_buffered.gdn_buffered(inputs, weights, held, batch.slots, out)
    else:
        slots, first = (batch.slots, batch.slots) if batch.state_slots is None else batch.state_slots, 0
        if isinstance(held, HostGdnState):
            state, slots, first = held.for_one_token(weights), (held.slots, held.slots), FIRST_HOST_SLOT
        buffer = held.buffer if isinstance(held, BufferedState) else None
        chained = partial(gdn_decode.gdn_decode, chained=True, starts_late=batch.starts_late, buffer=buffer)
        decode = chained if fused else plain_gdn_decode.gdn_decode
        decode(qkv, a, b, z, weights, state, slots[0], slots[1], out, first_slot=first)
    return out


def accepting(states: Sequence[GdnState]) -> Callable[[PendingUpdate, Tensor], None]:
    """What applies accepted tokens to all these layers, for as long as their pools stay where they are."""
    if states[0].recurrent.is_cuda:
        return partial(gdn_verify.gdn_accept, states, gdn_verify.pools_of(states))
    return lambda pending, accepted: plain_gdn_verify.gdn_accept(states, pending, accepted)


def takes_buffer(state: GdnState, spec: GdnSpec, rows: int) -> bool:
    pool = state.recurrent
    return not pool.is_cuda or gdn_decode.takes_buffer(rows, spec, pool, jit.gpu_of(pool.device))


def flushing(states: Sequence[GdnState], buffer: UpdateBuffer) -> Callable[[Tensor], None]:
    """As `accepting`, for the buffered updates of some slots."""
    if states[0].recurrent.is_cuda:
        return partial(gdn_decode.gdn_flush, states, gdn_verify.pools_of(states), buffer)
    return partial(plain_gdn_buffered.gdn_flush, states, buffer)
