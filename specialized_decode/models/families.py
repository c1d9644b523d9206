"""What sets each known family apart, by transformers' class names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    stack: str = "model"  # the path to embed_tokens, layers, norm and rotary_emb
    norm_offset: bool = False
    qk_norm: bool = False
    attention_gate: bool = False


FAMILIES = {
    "LlamaForCausalLM": Family("Llama"),
    "Qwen3ForCausalLM": Family("Qwen3", qk_norm=True),
    "Qwen3_5ForCausalLM": Family("Qwen3.5", norm_offset=True, qk_norm=True, attention_gate=True),
    "Qwen3_5ForConditionalGeneration": Family(
        "Qwen3.5", stack="model.language_model", norm_offset=True, qk_norm=True, attention_gate=True
    ),
}
KNOWN = ", ".join(sorted({family.name for family in FAMILIES.values()}))


def family_of(host: object) -> Family | None:
    """A subclass counts too: whether it computes anything else is checked module by module."""
    known = (kind.__name__ for kind in type(host).__mro__ if kind.__module__.startswith("transformers."))
    return next((FAMILIES[name] for name in known if name in FAMILIES), None)
