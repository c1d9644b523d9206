"""Lets our graphs read the model runner's own buffers, so that a step of theirs needs no attention metadata.

Building it is about a quarter of vLLM's loop on the CPU, and nearly all of it is for kernels that our graphs
do not have. Each request's GDN slots are looked up inside the graph. All that is left is to gather the
accepted tokens of a verify step, which is one launch. Such a step also finds its logits ready.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...operands import HostBatch, HostGdnState, Pages, State
from ..plugin import patch_points
from ..plugin.patch_points import Function, PatchPoint
from . import caches, known
from .binding import Backbone
from .lm_head import TargetHead
from .whole_step import MAX_VERIFIED

# In these, `prepare_attn` leaves nothing behind that the rest of a step reads. No comparison could tell.
_RELEASES = "0.35.", "0.36."
_MODEL_STATES = (
    "vllm.v1.worker.gpu.model_states.default.DefaultModelState",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState",
)
_MTP = "vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator"
_SHORTCUT = "specialized_decode_shortcut"  # on a model state

GraphShape = tuple[int, int]  # tokens and requests


@dataclass
class _Shortcut:
    runner: Any
    graphs: list[Mapping[GraphShape, object]]  # ours, of each of `_readers`
    accepted: Tensor | None = None  # by row of the batch; the model state keeps them by request
    heads: Mapping[GraphShape, TargetHead] = field(default_factory=dict)  # in those of the target
    answering: TargetHead | None = None  # it has the logits of the step under way


def shape_of(desc: Any) -> GraphShape:
    return desc.num_tokens, desc.num_reqs


def _readers(runner: Any) -> list[Any]:
    """The graph managers whose graphs read a step's metadata: the target's, and the first draft's."""
    drafter = runner.speculator
    return [runner.cudagraph_manager, *([drafter.prefill_cudagraph_manager] if drafter else [])]


def _shortcut_of(runner: Any) -> _Shortcut:
    return vars(runner.model_state).setdefault(_SHORTCUT, _Shortcut(runner, [{} for _ in _readers(runner)]))


def states_from(runner: Any, backbone: Backbone, batch: HostBatch, states: list[State]) -> list[State]:
    """`states`, with no tensor that the metadata's builders write."""
    _check(runner)
    _check_is_view(batch.lengths, runner.input_buffers.seq_lens)
    groups = {name: group for each in runner.attn_groups for group in each for name in group.layer_names}
    drafters = runner.speculator.draft_attn_layer_names if runner.speculator else set()
    if {*map(caches.name_of, backbone.holders)} != (drafters if backbone.mtp else groups.keys() - drafters):
        raise UnsupportedError("it has attention outside its stack of layers")
    caching = runner.vllm_config.cache_config.enable_prefix_caching

    def table_of(group: Any) -> Tensor:
        return runner.block_tables.input_block_tables[group.kv_cache_group_id][: len(batch.lengths)]

    @functools.cache
    def slots_of(group: Any, count: int) -> Tensor:
        from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

        table, spec = table_of(group), group.kv_cache_spec
        return mamba_get_block_table_tensor(table, batch.lengths, spec, caching, count - 1)[:, :count]

    @functools.cache
    def slot_of(group: Any) -> Tensor:
        return slots_of(group, 1)[:, 0].contiguous()

    own = list[State]()
    for holder, state in zip(backbone.holders, states, strict=True):
        group = groups[caches.name_of(holder)]
        if not isinstance(state, HostGdnState):
            assert isinstance(state, Pages)
            _check_is_view(state.table, table_of(group))
            own.append(state)
        elif state.accepted is None:
            own.append(state._replace(slots=slot_of(group)))
        else:
            slots = slots_of(group, state.slots.shape[1])
            own.append(state._replace(slots=slots, accepted=_accepted(runner)[: len(slots)]))
    return own


def _accepted(runner: Any) -> Tensor:
    """A row of padding keeps an earlier step's count, and has no slot to apply it to."""
    if (shortcut := _shortcut_of(runner)).accepted is None:
        shortcut.accepted = torch.ones_like(runner.model_state.num_accepted_tokens_gpu)
    return shortcut.accepted


def skip_metadata(
    runner: Any, manager: Any, shapes: Collection[GraphShape], heads: Mapping[GraphShape, TargetHead]
) -> None:
    """The manager's graphs of these shapes need none. A step builds none if all that would read it are such
    graphs, for as long as they last. Those among them that end with a head hand its logits to the sampler.
    """
    if shapes and manager in (readers := _readers(runner)):
        full = Counter(map(shape_of, manager.graphs))  # a shape must tell which one is replayed
        graphs = {shape_of(desc): graph for desc, graph in manager.graphs.items()}
        ours = weakref.WeakValueDictionary((shape, graphs[shape]) for shape in shapes if full[shape] == 1)
        _shortcut_of(runner).graphs[readers.index(manager)] = ours
        if manager is runner.cudagraph_manager:
            _shortcut_of(runner).heads = heads


def without_draft_metadata(runner: Any) -> contextlib.AbstractContextManager[None]:
    """Around the capture of a draft's graph of ours, which would schedule FlashAttention for each draft."""
    import vllm

    if not vllm.__version__.startswith(_RELEASES) or known.name_of(runner.speculator) != _MTP:
        return contextlib.nullcontext()
    return patch_points.replacing(runner.speculator, "_update_draft_decode_metadata", lambda *_: None)


def _check(runner: Any) -> None:
    import vllm

    config, kind = runner.vllm_config, known.name_of(runner.model_state)
    if config.speculative_config is not None and not (
        known.name_of(runner.speculator) == _MTP and runner.speculator.can_reuse_target_attn_metadata
    ):
        raise UnsupportedError("its drafter may read it")
    if config.kv_transfer_config is not None:
        raise UnsupportedError("its KV connector reads it")
    if not vllm.__version__.startswith(_RELEASES) or kind not in _MODEL_STATES:
        raise UnsupportedError(
            f"we do not know {type(runner.model_state).__name__} of vLLM {vllm.__version__}"
        )
    owner = ":".join(kind.rsplit(".", 1))
    patch_points.find(
        [
            PatchPoint(owner, "prepare_attn", "self input_batch cudagraph_mode ...", _skipping),
            PatchPoint(owner, "compute_sample_logits", "self hidden_states", _answering),
        ]
    )()


def _check_is_view(tensor: Tensor, buffer: Tensor) -> None:
    if (tensor.data_ptr(), tensor.stride()) != (buffer.data_ptr(), buffer.stride()):
        raise UnsupportedError("it has block tables or lengths of its own")


def _skipping(stock: Function) -> Function:
    def prepare_attn(state: Any, input_batch: Any, cudagraph_mode: Any, *args: Any, **kwargs: Any) -> Any:
        if not (shortcut := vars(state).get(_SHORTCUT)):
            return stock(state, input_batch, cudagraph_mode, *args, **kwargs)
        size, shortcut.answering = input_batch.num_tokens_after_padding, None
        if cudagraph_mode.name == "FULL" and size <= MAX_VERIFIED:
            if shortcut.accepted is not None:
                rows = shortcut.accepted[: input_batch.num_reqs]
                torch.index_select(state.num_accepted_tokens_gpu, 0, input_batch.idx_mapping, out=rows)
            shape = size, input_batch.num_reqs_after_padding
            if shape in shortcut.graphs[0] and len(input_batch.logits_indices) == input_batch.num_tokens:
                shortcut.answering = shortcut.heads.get(shape)
            if all(shape in graphs for graphs in shortcut.graphs):
                return {}
        return stock(state, input_batch, cudagraph_mode, *args, **kwargs)

    return prepare_attn


def _answering(stock: Function) -> Function:
    def compute_sample_logits(state: Any, hidden_states: Tensor) -> Tensor:
        if not ((shortcut := vars(state).get(_SHORTCUT)) and shortcut.answering):
            return stock(state, hidden_states)
        head, shortcut.answering = shortcut.answering, None  # a later call is not the step's
        if not known.is_passed_on_by(shortcut.runner):
            return stock(state, hidden_states)
        return head.answer(functools.partial(stock, state), hidden_states)

    return compute_sample_logits
