"""Judges the modules that `unwrapped` takes off.

`generate` is called through them, but `score` and `Decoder` pass them over.
"""

from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ..families import is_a, layers_of_wrapping
from .code import UnprovenError, prove
from .watch import Reads
from .wrappers import active_hooks, autocast_of

_STEERING_TUNERS = ("XLORA", "POLY")  # the `PeftModel`'s forward tells their modules what to do


def check_outer(model: Any) -> None:
    """Checks that calling `model` gives the same logits as calling the transformers model inside it."""
    for outer in layers_of_wrapping(model)[:-1]:
        if isinstance(outer, nn.Module) and active_hooks(outer):
            raise UnsupportedError(
                f"the {type(outer).__name__} has a forward hook; move it to a layer inside"
            )
        if is_a(outer, "peft", "PeftModel"):
            _check_peft(outer)


def _check_peft(model: Any) -> None:
    for name, config in model.peft_config.items():
        if getattr(config, "alora_invocation_tokens", None) or config.peft_type.value in _STEERING_TUNERS:
            raise UnsupportedError(
                f"the adapter {name} depends on the whole prompt; use generate, or the model's forward"
            )
    for module in (model, model.base_model):
        try:
            autocast_of(module, Reads())
        except UnprovenError as error:
            raise UnsupportedError(
                f"in the {type(module).__name__}, {error}; take that wrapper off"
            ) from None
        if reason := prove(type(module), "forward").reason or (
            active_hooks(module) and "it has a forward hook"
        ):
            raise UnsupportedError(f"in the {type(module).__name__}, {reason}; remove that")
