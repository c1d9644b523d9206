"""The patch points of vLLM 0.35 and 0.36.

Its own modules are imported only in a worker that has loaded its weights.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...errors import UnsupportedError, first_line
from ..plugin import patch_points, stay_stock
from ..plugin.patch_points import Function, PatchPoint

if TYPE_CHECKING:
    from .depths import Depths

_LAYERS = "vllm.model_executor.layers"
_GRAPHS = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager"
_APPLY = "self layer x bias"
_TARGETS = "ModelCudaGraphManager"  # any other manager's graphs are a drafter's

_latest: Callable[[], "Depths | None"] = type(None)  # of this process's worker, which holds them


def register() -> None:
    patch_points.find(
        [PatchPoint("vllm.v1.worker.worker_base:WorkerBase", "__init__", "self ...", _worker)]
    )()


def _worker(stock: Function) -> Function:
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)

        def load_model(*args: Any, **kwargs: Any) -> None:
            global _latest
            type(worker).load_model(worker, *args, **kwargs)
            try:
                from .depths import Depths

                worker.specialized_decode = Depths(worker, partial(_survey, worker), _group)
            except Exception as error:  # nothing may stop the engine from starting
                stay_stock("vllm", f"this version is not built as expected ({first_line(error)})")
            else:
                _latest = weakref.ref(worker.specialized_decode)

        def shutdown() -> None:
            vars(worker).pop("specialized_decode", None)  # it holds the weights, which vLLM now frees
            type(worker).shutdown(worker)

        worker.load_model, worker.shutdown = load_model, shutdown

    return init


def _group() -> Any:
    from vllm.distributed import get_tp_group

    return get_tp_group().cpu_group


def _survey(worker: Any, models: list[nn.Module]) -> Any:
    from vllm import envs
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.utils import cuda_unquantized_gemm
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from ...engine import routing
    from ..plugin.in_graph import wrapping_linear
    from ..plugin.starting import Survey

    config, draft = worker.vllm_config, worker.get_draft_model()
    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError("VLLM_BATCH_INVARIANT is set")
    if not isinstance(config.additional_config, dict):
        raise UnsupportedError(
            "its additional_config takes no mark, so its compile cache could hide the plug-in"
        )
    # Only a draft's head is called inside a graph. For the target's, see lm_head.py.
    drafting = set(draft.modules()) if draft is not None else set()
    head = PatchPoint(
        f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod", "apply", _APPLY, wrapping_linear
    )
    wrap = patch_points.find(
        [
            PatchPoint(f"{_LAYERS}.linear:UnquantizedLinearMethod", "apply", _APPLY, wrapping_linear),
            *([head] if drafting else []),
            PatchPoint(
                f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
                "_forward_core_decode_non_spec",
                "self mixed_qkv b a core_attn_out attn_metadata",
                _gdn,
            ),
            PatchPoint(_GRAPHS, "capture", "self create_forward_fn ...", _capture),
        ]
    )

    def is_plain(name: str, module: Any) -> bool:
        method: Any = getattr(module, "quant_method", None)
        if type(method) is UnquantizedEmbeddingMethod:
            return name.rpartition(".")[2] == "lm_head" and module in drafting
        return type(method) is UnquantizedLinearMethod and method._gemm_impl is cuda_unquantized_gemm

    def install() -> None:
        wrap()
        # The compile cache knows nothing of plug-ins. A traced graph holds our op for exactly these layers. A
        # text model inside another, or a draft, has a copy of the config.
        modules = [each for model in (worker.get_model(), draft) if model for each in model.named_modules()]
        mark = hashlib.sha256(
            repr([name for name, module in modules if routing.is_routed(module)]).encode()
        ).hexdigest()[:16]
        for each in (config, *(vars(module).get("vllm_config") for _, module in modules)):
            if isinstance(additional := getattr(each, "additional_config", None), dict):
                additional["specialized_decode"] = mark

    return Survey(worker.device, models, is_plain, [*_counts(worker)], install)


def _counts(worker: Any) -> Iterator[int]:
    """The token counts of the target's and the draft's full decode graphs."""
    config, runner = worker.vllm_config, worker.model_runner
    if config.compilation_config.cudagraph_mode.decode_mode().name != "FULL":
        return
    most, sizes = (
        config.scheduler_config.max_num_seqs,
        config.compilation_config.decode_cudagraph_capture_request_sizes,
    )
    shapes = [(1, most), *config.get_decode_cudagraph_query_lens(runner.decode_query_len).items()]
    if width := getattr(
        getattr(runner, "speculator", None), "num_query_per_req", None
    ):  # DFlash drafts in blocks
        shapes.append((width, most))
    yield from (min(size, limit) * width for size in sizes or () for width, limit in shapes)
    yield from config.get_draft_decode_cudagraph_request_sizes()
    if getattr(runner, "adaptive_verification", None) is not None:
        yield from config.get_varlen_decode_cudagraph_token_sizes(runner.decode_query_len)


def _is_decode(desc: Any) -> bool:
    """Whether a graph is for decode steps alone. A full graph for mixed batches has neither length."""
    return desc.cg_mode.name == "FULL" and (
        desc.uniform_token_count is not None or desc.max_query_len is not None
    )


def _capture(stock: Function) -> Function:
    from ...models.families import is_a
    from .depths import Capture

    def capture(manager: Any, create_forward_fn: Function, *args: Any, **kwargs: Any) -> Any:
        if (depths := _latest()) is None:
            return stock(manager, create_forward_fn, *args, **kwargs)
        graphs = Capture(type(manager).__name__, is_target=is_a(manager, "vllm", _TARGETS))

        def create(desc: Any) -> Function:
            forward = create_forward_fn(desc)
            return depths.running(graphs, desc)(forward) if _is_decode(desc) else forward

        result = stock(manager, create, *args, **kwargs)
        depths.captured(graphs, manager)
        # With a limit, it has only tried the largest, for their memory.
        if getattr(manager, "_max_full_descs_to_capture", None) is None:
            graphs.report()
        return result

    return capture


def _gdn(stock: Function) -> Function:
    from ...engine.routing import planned
    from ...operands import FIRST_HOST_SLOT
    from ..plugin.in_graph import gdn
    from .caches import conv_view

    def decode(
        layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, attn_metadata: Any
    ) -> None:
        (in_a_graph if planned() else stock)(layer, mixed_qkv, b, a, core_attn_out, attn_metadata)

    def in_a_graph(
        layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, attn_metadata: Any
    ) -> None:
        rows, (conv, state, *_), taps = (
            slice(attn_metadata.num_actual_tokens),
            layer.kv_cache,
            layer.conv1d.weight,
        )
        plain = not layer.use_replayssm and layer.activation in ("silu", "swish")
        if not plain or not gdn(
            "vllm",
            *(each[rows] for each in (mixed_qkv, a, b)),
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            state=state,
            slots=attn_metadata.non_spec_state_indices_tensor[rows],
            first_slot=FIRST_HOST_SLOT,
            conv_state=conv_view(conv)[..., : taps.shape[-1] - 1],
            conv_weight=taps,
            conv_bias=layer.conv1d.bias,
            out=core_attn_out[rows],
        ):
            stock(layer, mixed_qkv, b, a, core_attn_out, attn_metadata)

    return decode
