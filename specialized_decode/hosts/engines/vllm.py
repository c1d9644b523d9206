"""The seams of vLLM 0.35. Its own modules are imported only in a worker that has loaded its weights."""

import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from . import seams
from .seams import Function, Seam

_LAYERS = "vllm.model_executor.layers"
_GRAPHS = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager"


class _Latest(threading.local):
    was_decode = False  # the forward pass whose logits come next was a full decode graph


_latest = _Latest()


def register() -> None:
    seams.find([Seam("vllm.v1.worker.worker_base:WorkerBase", "__init__", "self ...", _worker)])()


def _worker(stock: Function) -> Function:
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)

        def load_model(*args: Any, **kwargs: Any) -> None:
            from .starting import start

            type(worker).load_model(worker, *args, **kwargs)
            start("vllm", _group, lambda: _survey(worker))

        worker.load_model = load_model

    return init


def _group() -> Any:
    from vllm.distributed import get_tp_group

    return get_tp_group().cpu_group


def _survey(worker: Any) -> Any:
    from vllm import envs
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.utils import cuda_unquantized_gemm
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from ...runtime import routing
    from .guest import wrapping_linear
    from .starting import Survey

    config, models = worker.vllm_config, [each for each in (worker.get_model(), worker.get_draft_model()) if each is not None]
    if envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError("VLLM_BATCH_INVARIANT is set")
    if not isinstance(config.additional_config, dict):
        raise UnsupportedError("its additional_config takes no mark, so its compile cache could hide the plug-in")
    wrap = seams.find(
        [
            Seam(f"{_LAYERS}.linear:UnquantizedLinearMethod", "apply", "self layer x bias", wrapping_linear),
            Seam(f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod", "apply", "self layer x bias", _head),
            Seam(
                f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
                "_forward_core_decode_non_spec",
                "self mixed_qkv b a core_attn_out attn_metadata",
                _gdn,
            ),
            Seam(_GRAPHS, "capture", "self create_forward_fn ...", _capture),
            Seam(_GRAPHS, "run_fullgraph", "self desc", _replay),
        ]
    )

    def is_plain(name: str, module: Any) -> bool:
        method: Any = getattr(module, "quant_method", None)
        if type(method) is UnquantizedEmbeddingMethod:
            return name.rpartition(".")[2] == "lm_head"
        return type(method) is UnquantizedLinearMethod and method._gemm_impl is cuda_unquantized_gemm

    def install() -> None:
        wrap()
        # The compile cache knows nothing of plug-ins. A traced graph holds our op for exactly these layers. A text model inside
        # another, or a draft, has a copy of the config.
        modules = [each for model in models for each in model.named_modules()]
        mark = hashlib.sha256(repr([name for name, module in modules if routing.is_routed(module)]).encode()).hexdigest()[:16]
        for each in (config, *(vars(module).get("vllm_config") for _, module in modules)):
            if isinstance(additional := getattr(each, "additional_config", None), dict):
                additional["specialized_decode"] = mark

    return Survey(worker.device, models, is_plain, [*_counts(worker)], install)


def _counts(worker: Any) -> Iterator[int]:
    compilation, most = worker.vllm_config.compilation_config, worker.vllm_config.scheduler_config.max_num_seqs
    if compilation.cudagraph_mode.decode_mode().name == "FULL":
        for size in compilation.decode_cudagraph_capture_request_sizes or ():
            yield from (min(size, most) * width for width in (1, worker.model_runner.decode_query_len))


def _is_decode(desc: Any) -> bool:
    """A full graph for mixed batches has neither length."""
    return desc.cg_mode.name == "FULL" and (desc.uniform_token_count is not None or desc.max_query_len is not None)


def _capture(stock: Function) -> Function:
    from .guest import Graphs

    def capture(manager: Any, create_forward_fn: Function, *args: Any, **kwargs: Any) -> Any:
        graphs = Graphs("vllm", type(manager).__name__)

        def create(desc: Any) -> Function:
            forward = create_forward_fn(desc)
            return graphs.running(desc.num_tokens)(forward) if _is_decode(desc) else forward

        result = stock(manager, create, *args, **kwargs)
        if getattr(manager, "_max_full_descs_to_capture", None) is None:  # else it has only tried the largest, for their memory
            graphs.report()
        return result

    return capture


def _replay(stock: Function) -> Function:
    def run_fullgraph(manager: Any, desc: Any) -> Any:
        _latest.was_decode = type(manager).__name__ == "ModelCudaGraphManager" and _is_decode(desc)
        return stock(manager, desc)

    return run_fullgraph


def _head(stock: Function) -> Function:
    """The target's head runs after its graph, not inside it."""
    from ...runtime import routing
    from .guest import wrapping_linear

    routed = wrapping_linear(stock)

    def apply(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.compiler.is_compiling() or not _latest.was_decode:
            return routed(method, layer, x, bias)
        _latest.was_decode = False
        with routing.active():
            return routed(method, layer, x, bias)

    return apply


def _gdn(stock: Function) -> Function:
    from vllm.model_executor.layers.mamba import mamba_utils

    from .guest import gdn

    def decode(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, attn_metadata: Any) -> None:
        rows, (conv, state, *_), taps = slice(attn_metadata.num_actual_tokens), layer.kv_cache, layer.conv1d.weight
        plain = not layer.use_replayssm and layer.activation in ("silu", "swish")
        if not plain or not gdn(
            "vllm",
            *(each[rows] for each in (mixed_qkv, a, b)),
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            state=state,
            slots=attn_metadata.non_spec_state_indices_tensor[rows],
            first_slot=1,
            conv_state=(conv if mamba_utils.is_conv_state_dim_first() else conv.mT)[..., : taps.shape[-1] - 1],
            conv_weight=taps,
            conv_bias=layer.conv1d.bias,
            out=core_attn_out[rows],
        ):
            stock(layer, mixed_qkv, b, a, core_attn_out, attn_metadata)

    return decode
