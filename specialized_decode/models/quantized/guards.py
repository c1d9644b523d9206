"""Refuses the calls of transformers that would go wrong on a quantized model.

The stand-ins are plain functions, so they tie the model in no cycle and serve its copies too.
"""

from typing import Any, NoReturn

from ...errors import UnsupportedError
from .modules import QuantizedExperts, QuantizedLinear


def attach_guards(model: Any) -> None:
    if isinstance(model.get_output_embeddings(), QuantizedLinear):
        model.resize_token_embeddings = _refuse_resizing
    if any(isinstance(module, QuantizedExperts) for module in model.modules()):
        model._load_pretrained_model = _load_whole_adapter


def _refuse_resizing(*_: Any, **__: Any) -> NoReturn:
    """transformers would resize the embedding, and only then fail at the head."""
    raise UnsupportedError(
        "a quantized LM head cannot be resized; first put a plain nn.Linear in its place, "
        "and `del model.resize_token_embeddings`"
    )


def _load_whole_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`load_adapter` reads its tensors through this, and only logs those that it has no place for."""
    info, *rest = type(model)._load_pretrained_model(model, *args, **kwargs)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            module.check_unadapted(info.unexpected_keys, f"{name}.")
    return info, *rest
