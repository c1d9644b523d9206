"""Lets our graphs read the model runner's own buffers, so that a step of theirs needs no attention metadata.

Building it is about a quarter of vLLM's loop on the CPU, and nearly all of it is for kernels that our graphs
do not have. The rest, each request's GDN slot, is looked up inside the graph.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from ...operands import HostBatch, HostGdnState, Pages, State
from ..plugin import patch_points
from ..plugin.patch_points import Function, PatchPoint
from . import caches, known
from .binding import Backbone

# In these, `prepare_attn` leaves nothing behind that the rest of a step reads. No comparison could tell.
_RELEASES = "0.35.", "0.36."
_MODEL_STATES = (
    "vllm.v1.worker.gpu.model_states.default.DefaultModelState",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState",
)
_GRAPHS = "specialized_decode_graphs"  # on a model state: by size


def states_from(runner: Any, backbone: Backbone, batch: HostBatch, states: list[State]) -> list[State]:
    """`states`, with no tensor that the metadata's builders write."""
    _check(runner)
    _check_is_view(batch.lengths, runner.input_buffers.seq_lens)
    groups = {name: group for each in runner.attn_groups for group in each for name in group.layer_names}
    if groups.keys() != {*map(caches.name_of, backbone.holders)}:
        raise UnsupportedError("it has attention outside its stack of layers")
    caching = runner.vllm_config.cache_config.enable_prefix_caching

    def table_of(group: Any) -> Tensor:
        return runner.block_tables.input_block_tables[group.kv_cache_group_id][: len(batch.lengths)]

    @functools.cache
    def slots_of(group: Any) -> Tensor:
        from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

        slots = mamba_get_block_table_tensor(table_of(group), batch.lengths, group.kv_cache_spec, caching, 0)
        return slots[:, 0].contiguous()

    own = list[State]()
    for holder, state in zip(backbone.holders, states, strict=True):
        group = groups[caches.name_of(holder)]
        if isinstance(state, HostGdnState):
            own.append(state._replace(slots=slots_of(group)))
        else:
            assert isinstance(state, Pages)
            _check_is_view(state.table, table_of(group))
            own.append(state)
    return own


def skip_metadata(runner: Any, manager: Any, sizes: Collection[int]) -> None:
    """A step builds none if it replays the manager's graph of one of these sizes, while that graph lasts."""
    if sizes and manager is runner.cudagraph_manager:
        full = Counter(desc.num_tokens for desc in manager.graphs)  # a size must tell which one is replayed
        ours = {size for size in sizes if full[size] == 1}
        graphs = {desc.num_tokens: graph for desc, graph in manager.graphs.items() if desc.num_tokens in ours}
        setattr(runner.model_state, _GRAPHS, weakref.WeakValueDictionary(graphs))


def _check(runner: Any) -> None:
    import vllm

    config, kind = runner.vllm_config, known.name_of(runner.model_state)
    if config.speculative_config is not None:
        raise UnsupportedError("it decodes speculatively")
    if config.kv_transfer_config is not None:
        raise UnsupportedError("its KV connector reads it")
    if not vllm.__version__.startswith(_RELEASES) or kind not in _MODEL_STATES:
        raise UnsupportedError(
            f"we do not know {type(runner.model_state).__name__} of vLLM {vllm.__version__}"
        )
    owner = ":".join(kind.rsplit(".", 1))
    patch_points.find([PatchPoint(owner, "prepare_attn", "self input_batch cudagraph_mode ...", _skipping)])()


def _check_is_view(tensor: Tensor, buffer: Tensor) -> None:
    if (tensor.data_ptr(), tensor.stride()) != (buffer.data_ptr(), buffer.stride()):
        raise UnsupportedError("it has block tables or lengths of its own")


def _skipping(stock: Function) -> Function:
    def prepare_attn(state: Any, input_batch: Any, cudagraph_mode: Any, *args: Any, **kwargs: Any) -> Any:
        graphs = vars(state).get(_GRAPHS, ())
        if cudagraph_mode.name == "FULL" and input_batch.num_tokens_after_padding in graphs:
            return {}
        return stock(state, input_batch, cudagraph_mode, *args, **kwargs)

    return prepare_attn
