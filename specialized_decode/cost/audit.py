"""Checks the count from a config against the tensors that a checkpoint holds."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..errors import InputError
from .families import Model, read_model
from .fields import Fields
from .storage import Storage

# Other towers, draft heads and buffers: a text step reads none of them as a parameter.
_BESIDE = re.compile(
    r"(^|\.)(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mm_projector|mtp)\."
    r"|(inv_freq|e_score_correction_bias|layer_scalar)$"
)
_KEYS_OR_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
# What a loader casts to the config's dtype, if it is stored in floats. Scales keep their own.
_PLAIN = re.compile(r"\.(weight|\w*bias|\w+_proj|A_log|D|sinks)$")
_TOLERANCE = (
    0.02  # writers of one quantized format differ in the dtypes of scales, and in small tensors of their own
)


@dataclass(frozen=True)
class Stored:
    name: str
    elements: int
    bytes: int
    is_float: bool  # of 16 bits or more


def _is_read(name: str, layer: int | None, model: Model, draft_layers: int) -> bool:
    """Checkpoints number their `draft_layers` after the model's, and may keep a borrowing layer's k and v."""
    if _BESIDE.search(name) or (model.tied and name.endswith("lm_head.weight")):
        return False
    if layer is None:
        return True
    if layer >= len(model.layers):
        return layer >= len(model.layers) + draft_layers
    return not (model.layers[layer][0].borrows_kv and _KEYS_OR_VALUES.search(name))


def audit(fields: Mapping[str, object], tensors: Iterable[Stored]) -> None:
    """Compares a config with a checkpoint layer by layer: parameters exactly, or bytes if the weights are
    quantized, since packing hides their number.
    """
    model = read_model(fields)
    storage = Storage(fields, model)
    quantized = storage.quantized
    expected, found = Counter[int | None](), Counter[int | None]()
    for layer, blocks in [*enumerate(model.layers), (None, model.outer_blocks)]:
        expected[layer] = sum(
            sum(storage.bytes(block, layer)) if quantized else block.parameters for block in blocks
        )
    tables = model.inputs.table + (0 if model.tied else model.embedding)
    expected[None] += tables * (storage.element_bytes if quantized else 1)
    draft_layers = Fields(fields).size("num_nextn_predict_layers", 0, least=0)
    for tensor in tensors:
        layer = int(match[1]) if (match := _LAYER.search(tensor.name)) else None
        if _is_read(tensor.name, layer, model, draft_layers):
            is_cast = tensor.is_float and _PLAIN.search(tensor.name)
            loaded = tensor.elements * storage.element_bytes if is_cast else tensor.bytes
            found[layer] += loaded if quantized else tensor.elements
    for layer in expected | found:
        if abs(found[layer] - expected[layer]) > (_TOLERANCE * expected[layer] if quantized else 0):
            where = "outside the layers" if layer is None else f"in layer {layer}"
            unit = "bytes" if quantized else "parameters"
            raise InputError(
                f"the weights have {found[layer]:,} {unit} {where}, and the config gives {expected[layer]:,}"
            )
