"""The weights that one rank of an engine multiplies by: merged as vLLM and SGLang merge them, and divided
among the ranks.
"""

from collections.abc import Iterator
from typing import Any

from ...errors import InputError, unsupported_reason
from ...models.families import FAMILIES
from ...tactics import Shape

# Their default sizes of decode graphs, as far as tactics go. vLLM's are those of a B200, which hold every
# other GPU's.
CAPTURE_SIZES = {
    "vllm": (*range(1, 7), *range(8, 16, 2), *range(16, 48, 4), *range(48, 65, 8)),
    "sglang": (1, 2, 4, 8, 12, *range(16, 65, 8)),
}
_VOCABULARY_UNIT = 64


def merged_shapes(config: Any, engine: str, tp: int) -> list[Shape]:
    """For the config of a known family."""
    shapes = (Shape((outputs,), inputs) for outputs, inputs in _sizes(config, engine, tp))
    return [shape for shape in dict.fromkeys(shapes) if unsupported_reason(shape.check) is None]


def _sizes(config: Any, engine: str, tp: int) -> Iterator[tuple[int, int]]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family, text = (
        FAMILIES[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]],
        config.get_text_config(decoder=True),
    )
    hidden, kinds = text.hidden_size, set(getattr(text, "layer_types", None) or ["full_attention"])

    def share(count: int, what: str) -> int:
        if count % tp:
            raise InputError(f"the model's {count} {what} cannot be divided among {tp} ranks")
        return count // tp

    def feed_forward(inner: int) -> tuple[tuple[int, int], ...]:
        own = share(inner, "feed-forward features")
        return (2 * own, hidden), (hidden, own)

    if "linear_attention" in kinds:
        keys = share(text.linear_num_key_heads, "GDN key heads") * text.linear_key_head_dim
        heads = share(text.linear_num_value_heads, "GDN value heads")
        values = heads * text.linear_value_head_dim
        yield from ((2 * (keys + values), hidden), (2 * heads, hidden), (hidden, values))
    if kinds - {"linear_attention"}:
        heads, dim = share(text.num_attention_heads, "attention heads"), getattr(text, "head_dim", None)
        dim = dim or hidden // text.num_attention_heads
        kv_heads = (
            1 if tp % text.num_key_value_heads == 0 else share(text.num_key_value_heads, "key-value heads")
        )
        yield from (
            ((heads * (1 + family.attention_gate) + 2 * kv_heads) * dim, hidden),
            (hidden, heads * dim),
        )
    experts = getattr(text, "num_experts", 0)
    if not experts or getattr(text, "mlp_only_layers", None) or getattr(text, "decoder_sparse_step", 1) > 1:
        yield from feed_forward(text.intermediate_size)
    if experts and engine == "sglang":  # vLLM's router has a GEMM of its own
        yield experts, hidden
    if experts and (inner := getattr(text, "shared_expert_intermediate_size", 0)):
        yield from (*feed_forward(inner), (1, hidden))
    yield share(-(-text.vocab_size // _VOCABULARY_UNIT) * _VOCABULARY_UNIT, "vocabulary rows"), hidden
