"""What sets each known family apart, by transformers' class names."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    name: str
    prefix: str  # of its classes' names
    text_prefix: str = ""  # of the stack's and the rotary embedding's, if that is another
    stack: str = "model"  # the path to embed_tokens, layers, norm and rotary_emb
    norm_offset: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    hybrid: bool = False  # it has GDN layers, a partial rotary embedding and a shared expert
    windows: Literal["none", "all", "by type"] = (
        "none"  # the layers whose mask heeds the config's `sliding_window`
    )
    interleaved_gdn: bool = False

    def class_of(self, role: str) -> str:
        is_text = self.text_prefix and role in ("Model", "RotaryEmbedding")
        return f"{self.text_prefix if is_text else self.prefix}{role}"


_HYBRID = Family("Qwen3-Next", "Qwen3Next", norm_offset=True, qk_norm=True, attention_gate=True, hybrid=True)
_QWEN3_5 = replace(_HYBRID, name="Qwen3.5", prefix="Qwen3_5", text_prefix="Qwen3_5Text")
_QWEN3_5_MOE = replace(_HYBRID, name="Qwen3.5-MoE", prefix="Qwen3_5Moe", text_prefix="Qwen3_5MoeText")

FAMILIES = {
    "LlamaForCausalLM": Family("Llama", "Llama"),
    "MistralForCausalLM": Family("Mistral", "Mistral", windows="all"),
    "Qwen2ForCausalLM": Family("Qwen2", "Qwen2", windows="by type"),
    "Qwen3ForCausalLM": Family("Qwen3", "Qwen3", qk_norm=True, windows="by type"),
    "Qwen3MoeForCausalLM": Family("Qwen3-MoE", "Qwen3Moe", qk_norm=True, windows="all"),
    "Qwen3NextForCausalLM": replace(_HYBRID, interleaved_gdn=True),
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5ForConditionalGeneration": replace(_QWEN3_5, stack="model.language_model"),
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": replace(_QWEN3_5_MOE, stack="model.language_model"),
}
KNOWN = ", ".join(sorted({family.name for family in FAMILIES.values()}))


def known_class(host: object) -> type | None:
    """The class of transformers that the model is, or derives from.

    Whether it still computes that is proven later.
    """
    kinds = (kind for kind in type(host).__mro__ if kind.__module__.startswith("transformers."))
    return next((kind for kind in kinds if kind.__name__ in FAMILIES), None)


def family_of(host: object) -> Family | None:
    return FAMILIES[kind.__name__] if (kind := known_class(host)) else None


def unwrapped(model: Any) -> Any:
    """The transformers model inside a pipeline, a compiled module, or a `PeftModel` whose adapters all lie in
    its modules.
    """
    return layers_of_wrapping(model)[-1]


def layers_of_wrapping(model: Any) -> list[Any]:
    """From the model as it was given to the one inside."""
    if is_a(model, "transformers", "Pipeline"):
        return [model, *layers_of_wrapping(model.model)]
    if is_a(model, "torch", "OptimizedModule"):
        return [model, *layers_of_wrapping(model._orig_mod)]
    if is_a(model, "peft", "PeftModel") and not any(
        config.is_prompt_learning for config in model.peft_config.values()
    ):
        return [model, *layers_of_wrapping(model.get_base_model())]
    return [model]


def is_a(value: object, package: str, *names: str) -> bool:
    """`isinstance`, without importing the package."""
    named = [kind for kind in type(value).__mro__ if kind.__name__ in names]
    return any(kind.__module__.startswith(f"{package}.") for kind in named)
