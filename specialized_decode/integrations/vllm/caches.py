"""vLLM's caches and attention metadata, as the views and the batch that our forward takes.

What it cannot take raises `UnsupportedError`.
"""

from typing import Any

import torch
from torch import Tensor

from ... import jit
from ...errors import UnsupportedError
from ...kernels.attention_decode import check_pages
from ...kernels.gdn_verify import check_snapshots
from ...operands import MAX_WIDTH, GdnState, GdnWeights, HostBatch, HostGdnState, Pages, State
from .binding import Backbone

_OTHER_MASKS = "mm_prefix_query_range_tensor", "mm_prefix_range_tensor", "rswa_prefix_lens"


def is_gdn(holder: Any) -> bool:
    return hasattr(holder, "conv1d")


def name_of(holder: Any) -> str:
    """The key of its metadata."""
    return holder.prefix if is_gdn(holder) else holder.layer_name


def pools_of(holder: Any) -> tuple[Tensor, ...]:
    return tuple(holder.kv_cache[:2]) if is_gdn(holder) else (holder.kv_cache,)


def _are_dense(*tensors: Tensor) -> bool:
    return all(each.shape[-1] == 1 or each.stride(-1) == 1 for each in tensors)


def read_batch(backbone: Backbone, context: Any, positions: Tensor, width: int) -> HostBatch:
    """`context` is vLLM's forward context. Its tensors keep their addresses from one replay to the next."""
    name = next(name_of(each) for each in backbone.holders if not is_gdn(each))
    metadata, rows = context.attn_metadata[name], positions.shape[-1]
    lengths, places = metadata.seq_lens, context.slot_mapping[name][:rows]
    if width > MAX_WIDTH:
        raise UnsupportedError(f"it verifies more than {MAX_WIDTH} tokens of a request")
    if metadata.max_query_len != width or len(lengths) * width != rows or len(places) != rows:
        raise UnsupportedError(f"its metadata is not that of {rows // width} requests of {width} tokens")
    dtypes = lengths.dtype, places.dtype, positions.dtype
    if dtypes != (torch.int32, torch.int64, torch.int64) or not _are_dense(lengths, places, positions):
        raise UnsupportedError("its metadata has other types than we know")
    return HostBatch(lengths, places, positions.expand(3, rows), width)


def read_states(backbone: Backbone, context: Any, width: int) -> list[State]:
    layers = zip(backbone.holders, backbone.model.layers, strict=True)
    return [read_state(holder, pools_of(holder), layer.mixer, context, width) for holder, layer in layers]


def read_state(holder: Any, pools: tuple[Tensor, ...], weights: object, context: Any, width: int) -> State:
    metadata = context.attn_metadata[name_of(holder)]
    if isinstance(weights, GdnWeights):
        return _gdn_state(pools, weights, metadata, width)
    if metadata.causal is not True or any(getattr(metadata, each, None) is not None for each in _OTHER_MASKS):
        raise UnsupportedError("its attention is not plainly causal")
    (pool,), heads = pools, (holder.num_kv_heads, 2 * holder.head_size)
    if pool.dim() != 4 or pool.shape[1::2] != heads or pool.dtype != holder.dtype:
        raise UnsupportedError(
            f"its KV cache is {[*pool.shape]} of {pool.dtype}, a layout that we do not know"
        )
    keys, values = pool.chunk(2, dim=-1)
    check_pages(pages := Pages(keys, values, metadata.block_table))
    return pages


def conv_view(pool: Tensor) -> Tensor:
    """[slots, channels, columns], whichever way vLLM keeps it."""
    from vllm.model_executor.layers.mamba import mamba_utils

    return pool if mamba_utils.is_conv_state_dim_first() else pool.mT


def _gdn_state(pools: tuple[Tensor, ...], weights: GdnWeights, metadata: Any, width: int) -> HostGdnState:
    conv, recurrent = pools
    state = GdnState(recurrent, conv_view(conv))
    verifies = metadata.spec_sequence_masks is not None
    if metadata.num_prefills or (metadata.num_decodes if verifies else width > 1):
        raise UnsupportedError("its GDN layers take the batch as a mixed one")
    slots = metadata.spec_state_indices_tensor if verifies else metadata.non_spec_state_indices_tensor
    accepted = metadata.num_accepted_tokens if verifies else None
    if not _are_dense(slots) or (
        accepted is not None and (slots.shape[1] < width or accepted.dtype != torch.int32)
    ):
        raise UnsupportedError("its metadata has other types than we know")
    held = HostGdnState(state, slots, accepted)
    if verifies and recurrent.is_cuda:
        check_snapshots(held, weights, width, jit.gpu_of(recurrent.device))
    return held
