"""The modules of vLLM that our step can stand in for, and the settings with which it can."""

import itertools
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...models.proof.source import identity_of
from ...ops.eligibility import Transparent
from ..plugin import patch_points

_MODELS = "vllm.model_executor.models"
STACKS = {  # from the embedding to the last norm; each with its family
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5Model": "Qwen3.5",
    "vllm.models.qwen3_5.nvidia.mtp.Qwen3_5MultiTokenPredictor": "Qwen3.5",
    f"{_MODELS}.qwen3_next.Qwen3NextModel": "Qwen3-Next",
    f"{_MODELS}.qwen3_next_mtp.Qwen3NextMultiTokenPredictor": "Qwen3-Next",
    f"{_MODELS}.qwen3.Qwen3Model": "Qwen3",
    f"{_MODELS}.qwen3_moe.Qwen3MoeModel": "Qwen3-MoE",
    f"{_MODELS}.llama.LlamaModel": "Llama",
    f"{_MODELS}.mistral.MistralModel": "Mistral",
    "transformers.models.llama.modeling_llama.LlamaModel": "Llama",
    "transformers.models.qwen2.modeling_qwen2.Qwen2Model": "Qwen2",
}
OFFSET_NORMS = "GemmaRMSNorm", "Qwen3_5RMSNorm"

_FAMILIES = "Qwen3_5", "Qwen3Next", "Qwen3", "Qwen3Moe", "Qwen2", "Llama", "Mistral"
_CLASSES = {
    "layer": [f"{each}DecoderLayer" for each in _FAMILIES],
    "attention": [f"{each}Attention" for each in _FAMILIES],
    "attention core": ["Attention"],
    "attention backend": ["FlashAttentionImpl", "TritonAttentionImpl"],
    "rotary embedding": [
        f"{each}RotaryEmbedding" for each in ("", "M", "Llama3", "YaRNScaling", "Llama", "Qwen2")
    ],
    "GDN": ["QwenGatedDeltaNetAttention"],
    "MLP": [f"{each}MLP" for each in _FAMILIES],
    "block of experts": [f"{each}SparseMoeBlock" for each in _FAMILIES],
    "runner of experts": ["MoERunner"],
    "router": ["FusedTopKRouter"],
    "activation": ["SiluAndMul"],
    "norm": ["RMSNorm", "TPAwareRMSNorm", *OFFSET_NORMS],
    "gated norm": ["RMSNormGated"],
    "embedding": ["VocabParallelEmbedding"],
    "linear layer": [
        *(f"{each}ParallelLinear" for each in ("Column", "MergedColumn", "QKV", "Row")),
        *("ReplicatedLinear", "GateLinear"),
    ],
}
_PACKAGES = "vllm.", "transformers.models."
_SILU = "silu", "swish"
_SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {  # the values that each may have, if it is there
    "layer": {"layer_scale": (False,), "ada_rms_norm_t_cond": (None,)},
    "attention": {"do_llama_4_scaling": (False,)},
    "attention backend": {
        "kv_cache_dtype": ("auto", "bfloat16", "float16"),
        "attn_type": ("decoder",),
        "logits_soft_cap": (0,),
        "chunk_lookback": (-1,),
        **dict.fromkeys(("alibi_slopes", "sinks", "kv_sharing_target_layer_name"), (None,)),
    },
    "rotary embedding": {"is_neox_style": (True,)},
    "GDN": {"beta_scale": (1,), "use_replayssm": (False,), "activation": _SILU},
    "block of experts": {"is_fused_shared_expert_enabled": (False,), "enable_eplb": (False,)},
    "runner of experts": {"routed_scaling_factor": (1,)},
    "router": {"scoring_func": ("softmax",)},
    "norm": {"variance_size_override": (None,)},
    "gated norm": {"activation": _SILU, "norm_before_gate": (True,), "group_size": (None,)},
    "linear layer": {"skip_bias_add": (False,)},
}


def name_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def entry_of(host: nn.Module, stack: nn.Module) -> nn.Module:
    """What is called with a step's flat tokens. A stack of transformers has vLLM's adapter around it."""
    if name_of(stack).startswith("vllm."):
        entry = stack
    elif type(entry := host).__name__ != "TransformersForCausalLM" or host.pre_head is not None:
        raise UnsupportedError(f"its {type(stack).__name__} is part of a {type(host).__name__}")
    check_unpatched(entry)
    check_unpatched(stack)
    return entry


def check_passed_on(host: nn.Module, stack: nn.Module) -> None:
    """Checks that the stack's output is the host's: only vLLM's own code stands around it."""
    for module in host.modules():
        if module is not stack and stack in module.modules():
            if not name_of(module).startswith("vllm."):
                raise UnsupportedError(f"{type(module).__name__} may change the hidden states")
            check_unpatched(module)


def check(module: Any, role: str) -> None:
    """Checks that a module is vLLM's own for that role, as we know it."""
    if type(module).__name__ not in _CLASSES[role] or not name_of(module).startswith(_PACKAGES):
        raise UnsupportedError(f"its {role} is a {type(module).__name__}")
    for name, usual in _SETTINGS.get(role, {}).items():
        found = getattr(module, name, usual[0])
        if not isinstance(found, str | int | float | None) or found not in usual:
            raise UnsupportedError(f"its {role} has {name}={getattr(found, 'shape', found)}")
    if isinstance(module, nn.Module):
        check_unpatched(module)


def is_vllms(method: Any) -> bool:
    """By its code and that of all it wraps, since `functools.wraps` gives any function vLLM's names."""
    function = patch_points.stock_of(getattr(method, "__func__", method))
    if not identity_of(function, "vllm", "torch"):
        return False
    return not hasattr(function, "__wrapped__") or is_vllms(function.__wrapped__)


def check_method(owner: object, name: str) -> None:
    if not is_vllms(getattr(owner, name)):
        raise UnsupportedError(f"the {name} of its {type(owner).__name__} has been replaced")


def is_passed_on_by(runner: Any) -> bool:
    """Whether only vLLM's own code has a step's hidden states until the model's `compute_logits`."""
    methods = runner.execute_model, runner.sample_tokens, runner.sample
    return all(map(is_vllms, (*methods, runner.model_state.compute_sample_logits)))


class WayToHead:
    """What the hidden states meet from a model's `compute_logits` to its head's GEMM."""

    def __init__(self, host: nn.Module, head: Any) -> None:
        modules = dict(host.named_modules())
        self._processors = [each for name, each in modules.items() if name.endswith("logits_processor")]
        self._hosts = [each for each in modules.values() if hasattr(each, "compute_logits")]
        self._head = head
        self._parts = self._present_parts()
        self._methods = [
            *((each, "compute_logits") for each in self._hosts),
            *itertools.product(self._processors, ("forward", "_get_logits", "_apply_head")),
            (head.quant_method, "apply"),
        ]
        for owner, name in self._methods:
            check_method(owner, name)

    def is_unchanged(self) -> bool:
        return (
            self._present_parts() == self._parts
            and all(is_vllms(getattr(owner, name)) for owner, name in self._methods)
            and not any(map(_has_pre_hook, self._processors))
        )

    def _present_parts(self) -> list[object]:
        """vLLM looks these up at each step, so a new one takes effect there without another capture."""
        children = (child for each in self._hosts for child in each._modules.values())
        return [*children, self._head.quant_method, self._head.weight.data_ptr()]


def _has_pre_hook(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)


def check_unpatched(module: nn.Module) -> None:
    name, own = type(module).__name__, vars(module).get("forward")
    if _has_pre_hook(module) or module._forward_hooks or nn.modules.module._global_forward_hooks:
        raise UnsupportedError(f"its {name} has a forward hook")
    if name_of(module).startswith("transformers."):
        return  # vLLM rewrites their code as it merges their weights, so only the comparison can tell
    is_replaced = own is not None and not isinstance(own, Transparent)
    if is_replaced or not is_vllms(type(module).forward):
        raise UnsupportedError(f"the forward of its {name} has been replaced")


def check_config(config: Any) -> None:
    """Checks that the engine warms each graph up, and wants nothing of a step but the hidden states."""
    from vllm import envs

    if getattr(envs, "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME", False):
        raise UnsupportedError(
            "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME skips the warm-ups in which ours is checked"
        )
    parallel = config.parallel_config
    for kind in ("tensor", "pipeline", "data", "prefill_context"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            raise UnsupportedError(f"it runs with {kind.replace('_', ' ')} parallelism")
    if config.lora_config is not None:
        raise UnsupportedError("LoRA is enabled")
    if config.aux_output_config.enable_return_routed_experts:
        raise UnsupportedError("it returns the routed experts")
