"""Proves the code of transformers that our loop stands in for: its loop, caches and processors."""

import functools
from typing import Any

from transformers import GenerationMixin, PreTrainedTokenizerBase

from ...errors import UnsupportedError, unsupported_reason
from ...models.proof import release
from ...models.proof.code import check_instance, prove
from ...models.proof.judge import unproven

_LOOP = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_PREPARING = ("_prepare_generation_config", "_validate_model_kwargs", "_supports_logits_to_keep")
_CACHE = ("update", "get_seq_length", "get_mask_sizes", "get_query_offset", "__getattribute__")
_STATE = ("conv_state", "recurrent_state", "previous_state", "recording_past", "increase_count")


def check_loop(model: Any) -> None:
    if missing := [name for name in (*_LOOP, "_prepare_generation_config") if not hasattr(model, name)]:
        raise UnsupportedError(
            f"this release of transformers has no {missing[0]}; install a newer specialized-decode"
        )
    reason = prove(type(model), "generate", deep=False).reason or unsupported_reason(
        check_instance, model, *_LOOP
    )
    if reason:
        raise UnsupportedError(unproven(reason))


def prepares_as_tested(model: Any) -> bool:
    """Whether a model's `generate` prepares a call by the very code that we have read."""
    kind, names = type(model), ("generate", *_PREPARING)
    return (
        release.is_tested(model)
        and vars(model).keys().isdisjoint(_PREPARING)
        and all(getattr(kind, name) is getattr(GenerationMixin, name) for name in names)
        and prove(GenerationMixin, *names, deep=False).reason is None
    )


def check_cache_code(cache: Any) -> None:
    layers = {type(layer): layer for layer in cache.layers}
    patched = [layer for layer in cache.layers if "update" in vars(layer)]
    found = (
        unsupported_reason(check_instance, each, *_cache_methods(each.__class__))
        for each in (cache, *layers.values(), *patched)
    )
    if reason := next(filter(None, found), None):
        raise UnsupportedError(unproven(f"in its cache, {reason}"))


@functools.cache
def _cache_methods(kind: type) -> tuple[str, ...]:
    return (*_CACHE, *(name for name in dir(kind) if any(word in name for word in _STATE)))


def is_transformers_own(value: Any, *methods: str) -> bool:
    """Whether a processor, a criterion or a streamer runs nothing of the user's."""
    if not any(kind.__module__.startswith("transformers.") for kind in type(value).__mro__):
        return False
    holds_code = any(
        callable(each) and not isinstance(each, PreTrainedTokenizerBase) for each in vars(value).values()
    )
    return not holds_code and unsupported_reason(check_instance, value, *(methods or ("__call__",))) is None
