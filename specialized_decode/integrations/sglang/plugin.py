"""The patch points of SGLang 1.0."""

import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from ..plugin import patch_points
from ..plugin.patch_points import Function, PatchPoint

_EXECUTOR, _LAYERS = "sglang.srt.model_executor", "sglang.srt.layers"
_RUNNER = f"{_EXECUTOR}.model_runner:ModelRunner"


class _Current(threading.local):
    graphs: Any = None  # of the decode runner that is capturing


_current = _Current()


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    patch_points.find(
        [PatchPoint(_RUNNER, "initialize", "self", lambda stock: stock)]
    )  # a hook that fails would only be logged
    HookRegistry.register(f"{_RUNNER.replace(':', '.')}.initialize", _initialize, HookType.AROUND)


def _initialize(stock: Function, runner: Any) -> None:
    from ..plugin.starting import start

    stock(runner)
    start("sglang", _group, lambda: _survey(runner))


def _group() -> Any:
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().tp_group.cpu_group


def _survey(runner: Any) -> Any:
    from sglang.srt.layers.quantization import unquant
    from sglang.srt.runtime_context import get_exec
    from sglang.srt.utils.foundry_adapter import get_foundry_adapter

    from ..plugin.in_graph import wrapping_linear
    from ..plugin.starting import Survey

    if get_exec().deterministic.enable_deterministic_inference:
        raise UnsupportedError("deterministic inference is enabled")
    if get_foundry_adapter().enabled:
        raise UnsupportedError("it stores its graphs on disk")
    wrap = patch_points.find(
        [
            PatchPoint(
                f"{_LAYERS}.quantization.unquant:UnquantizedLinearMethod",
                "apply",
                "self layer x bias",
                wrapping_linear,
            ),
            PatchPoint(
                f"{_LAYERS}.logits_processor:LogitsProcessor",
                "_compute_lm_head",
                "self hidden_states lm_head embedding_bias out",
                _head,
            ),
            # Below `packed_decode`, past its branch for ReplaySSM, and inside the custom op that a traced
            # model calls.
            PatchPoint(
                f"{_LAYERS}.attention.linear.kernels.gdn_triton",
                "fused_recurrent_gated_delta_rule_packed_decode",
                "mixed_qkv a b A_log dt_bias scale initial_state out ssm_state_indices "
                "use_qk_l2norm_in_kernel",
                _gdn,
            ),
            PatchPoint(
                f"{_EXECUTOR}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner",
                "capture",
                "self",
                _capture,
            ),
            PatchPoint(
                f"{_EXECUTOR}.runner_backend.full_cuda_graph_backend:FullCudaGraphBackend",
                "capture_one",
                "self shape_key forward_fn ...",
                _capture_one,
            ),
        ]
    )
    backend = unquant.get_bf16_gemm_backend()

    def is_plain(name: str, module: Any) -> bool:
        method = type(getattr(module, "quant_method", None))
        if name.rpartition(".")[2] == "lm_head":
            return method is unquant.UnquantizedEmbeddingMethod
        return method is unquant.UnquantizedLinearMethod and not (backend.is_cutedsl() or backend.is_gemv())

    return Survey(next(runner.model.parameters()).device, [runner.model], is_plain, [*_counts()], wrap)


def _counts() -> Iterator[int]:
    from sglang.srt.runtime_context import get_exec, get_schedule, get_spec

    decode, spec = get_exec().graph.cuda_graph_config.decode, get_spec()
    widths = (
        (spec.speculative_eagle_topk or 1, spec.speculative_num_draft_tokens or 1)
        if spec.speculative_algorithm
        else (1,)
    )
    if decode.backend == "full":
        most = get_schedule().max_running_requests or sys.maxsize  # which gets a graph too
        yield from (min(size, most) * width for size in decode.bs or () for width in widths)


def _capture(stock: Function) -> Function:
    """Wraps SGLang's graph capture.

    Target, verify and draft runners come through here, but for multi-layer EAGLE's single graph.
    """
    from ..plugin.in_graph import Graphs

    def capture(runner: Any) -> None:
        _current.graphs = graphs = Graphs("sglang", type(runner).__name__)
        try:
            stock(runner)
        finally:
            _current.graphs = None
        graphs.report()

    return capture


def _capture_one(stock: Function) -> Function:
    def capture_one(backend: Any, shape_key: Any, forward_fn: Function, *args: Any, **kwargs: Any) -> Any:
        if _current.graphs is not None:
            forward_fn = _current.graphs.running(shape_key.size)(forward_fn)
        return stock(backend, shape_key, forward_fn, *args, **kwargs)

    return capture_one


def _head(stock: Function) -> Function:
    from ..plugin.in_graph import linear

    def compute(
        processor: Any, hidden_states: Tensor, lm_head: Any, embedding_bias: Any = None, *, out: Any = None
    ) -> Tensor:
        wider = (
            processor.use_fp32_lm_head
            or processor.use_fp32_lm_head_output
            or processor.rl_on_policy_target is not None
        )
        plain = (
            not wider
            and embedding_bias is None
            and hidden_states.dtype == getattr(lm_head, "weight", hidden_states).dtype
        )
        logits = (
            linear(lm_head, hidden_states, None) if plain else None
        )  # the caller copies what is not `out`
        return stock(processor, hidden_states, lm_head, embedding_bias, out=out) if logits is None else logits

    return compute


def _gdn(stock: Function) -> Function:
    from ..plugin.in_graph import gdn

    def decode(
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        initial_state: Tensor,
        out: Tensor,
        ssm_state_indices: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> tuple[Tensor, Tensor]:
        operands = {
            "a_log": A_log,
            "dt_bias": dt_bias,
            "scale": scale,
            "state": initial_state,
            "slots": ssm_state_indices,
        }
        if use_qk_l2norm_in_kernel and gdn("sglang", mixed_qkv, a, b, **operands, out=out[:, 0]):
            return out, initial_state
        return stock(
            mixed_qkv,
            a,
            b,
            A_log,
            dt_bias,
            scale,
            initial_state,
            out,
            ssm_state_indices,
            use_qk_l2norm_in_kernel,
        )

    return decode
