"""What sets each known family apart, by transformers' class names."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    stack: str = "model"  # the path to embed_tokens, layers, norm and rotary_emb
    norm_offset: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    windowed: bool = False  # its attention heeds a `sliding_window`
    interleaved_gdn: bool = False


_QWEN3 = Family("Qwen3", qk_norm=True, windowed=True)
_QWEN3_5 = Family("Qwen3.5", norm_offset=True, qk_norm=True, attention_gate=True)
_QWEN3_5_MOE = replace(_QWEN3_5, name="Qwen3.5-MoE")

FAMILIES = {
    "LlamaForCausalLM": Family("Llama"),
    "MistralForCausalLM": Family("Mistral", windowed=True),
    "Qwen2ForCausalLM": Family("Qwen2", windowed=True),
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3MoeForCausalLM": replace(_QWEN3, name="Qwen3-MoE"),
    "Qwen3NextForCausalLM": replace(_QWEN3_5, name="Qwen3-Next", interleaved_gdn=True),
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5ForConditionalGeneration": replace(_QWEN3_5, stack="model.language_model"),
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": replace(_QWEN3_5_MOE, stack="model.language_model"),
}
KNOWN = ", ".join(sorted({family.name for family in FAMILIES.values()}))


def family_of(host: object) -> Family | None:
    """A subclass counts too: whether it computes anything else is checked module by module."""
    known = (kind.__name__ for kind in type(host).__mro__ if kind.__module__.startswith("transformers."))
    return next((FAMILIES[name] for name in known if name in FAMILIES), None)


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel` whose adapters all lie in its modules. Any other is given back."""
    if not any(kind.__name__ == "PeftModel" and kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        return model
    return model if any(config.is_prompt_learning for config in model.peft_config.values()) else model.get_base_model()
