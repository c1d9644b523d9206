"""The weights that one rank of an engine multiplies by: merged as vLLM and SGLang merge them, and divided
among the ranks.
"""

from collections.abc import Iterator
from typing import Any

from ...cost.fields import Fields
from ...errors import unsupported_reason
from ...models.families import FAMILIES
from ...spec import AttentionSpec, GdnSpec, MlpSpec, ProjectionSpec, TensorParallel, head_projection
from ...tactics import Shape

# Their default sizes of decode graphs, as far as tactics go. vLLM's are those of a B200, which hold every
# other GPU's.
CAPTURE_SIZES = {
    "vllm": (*range(1, 7), *range(8, 16, 2), *range(16, 48, 4), *range(48, 65, 8)),
    "sglang": (1, 2, 4, 8, 12, *range(16, 65, 8)),
}
_VOCABULARY_UNIT = 64
_UNEVEN = "the model's {count} {what} cannot be divided among {ranks} ranks"


def merged_shapes(config: Any, engine: str, tp: int) -> list[Shape]:
    """One rank's distinct shapes that a tactic can take, for the config of a known family."""
    shapes = (
        Shape((outputs,), inputs) for outputs, inputs in _sizes(config, engine, TensorParallel(tp, _UNEVEN))
    )
    return [shape for shape in dict.fromkeys(shapes) if unsupported_reason(shape.check) is None]


def _sizes(config: Any, engine: str, tp: TensorParallel) -> Iterator[tuple[int, int]]:
    """The outputs and inputs of each weight."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = FAMILIES[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    text = config.get_text_config(decoder=True)
    hidden, size = text.hidden_size, Fields(text.to_dict()).size
    kinds = set(getattr(text, "layer_types", None) or ["full_attention"])

    def merged(*projections: ProjectionSpec) -> list[tuple[int, int]]:
        return [(each.rows, each.inputs) for each in projections]

    def feed_forward(inner: int) -> list[tuple[int, int]]:
        return merged(*MlpSpec(inner).shard(tp, "feed-forward features").projections(hidden))

    if "linear_attention" in kinds:
        # Whatever the checkpoint has, the engines keep two weights: qkv with z, and b with a.
        gdn = GdnSpec.from_config(size, interleaved=True)
        tp.divide(gdn.key_heads, "GDN key heads")  # the fewer heads are the limit to name
        inputs, out = gdn.shard(tp).projections(hidden)
        yield from ((rows, hidden) for rows in inputs.outputs.values())
        yield from merged(out)
    if kinds - {"linear_attention"}:
        attention = AttentionSpec.from_config(size, gated=family.attention_gate)
        yield from merged(*attention.shard(tp).projections(hidden))
    experts = getattr(text, "num_experts", 0)
    if not experts or getattr(text, "mlp_only_layers", None) or getattr(text, "decoder_sparse_step", 1) > 1:
        yield from feed_forward(text.intermediate_size)
    if experts and engine == "sglang":  # vLLM's router has a GEMM of its own
        yield experts, hidden
    if experts and (inner := getattr(text, "shared_expert_intermediate_size", 0)):
        yield from (*feed_forward(inner), (1, hidden))
    padded = -(-text.vocab_size // _VOCABULARY_UNIT) * _VOCABULARY_UNIT
    yield from merged(head_projection(hidden, tp.divide(padded, "vocabulary rows")))
