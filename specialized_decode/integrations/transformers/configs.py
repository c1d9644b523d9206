"""Gives the `GenerationConfig` that transformers would prepare for a call, without merging its defaults anew.

That merge, and a search of the model's config for old settings, take longer than a short prompt does.
"""

import copy
from typing import Any

import transformers
from transformers import GenerationConfig

from ...errors import unsupported_reason
from ...models.proof.code import check_instance, prove
from .generation_code import prepares_as_tested

_MERGING = (
    *("__init__", "__setattr__", "__copy__", "__deepcopy__"),
    *("to_dict", "update", "validate", "_get_default_generation_params"),
)
_SCALARS, _CONTAINERS = (type(None), bool, int, float, str), (list, tuple, set, dict)


class Configs:
    """Keeps one model's latest merge, by the text of the configs that went into it.

    It is used only while the code that made it is transformers' own, whose warnings each come once.
    """

    def __init__(self) -> None:
        self._latest: tuple[str, Any] = ("", None)  # a single attribute, so that threads need no lock

    def merged(self, model: Any, given: Any) -> Any:
        """A config of the caller's own: the given one, then the model's, then transformers' defaults."""
        return self._recalled(model, given) or _merge(model, given)

    def prepared(self, model: Any, given: Any, /, **options: Any) -> tuple[Any, dict[str, Any]]:
        """As the model's `_prepare_generation_config`, which is left all that it might warn of or refuse."""
        if (config := self._recalled(model, given)) is not None and (
            _has_no_old_settings(model.config)
            if given is None
            else not any(hasattr(config, name) for name in options)
        ):
            inputs = config.update(**options)
            if not (config.cache_implementation or config.output_attentions or config.output_hidden_states):
                return config, inputs
        return model._prepare_generation_config(given, **options)

    def _recalled(self, model: Any, given: Any) -> Any:
        """None where a merge cannot be kept."""
        sources = [model.generation_config, *([] if given is None else [given])]
        if (
            any(type(each) is not GenerationConfig or each.cache_implementation for each in sources)
            or not prepares_as_tested(model)
            or prove(GenerationConfig, *_MERGING).reason
        ):
            return None
        known, config = self._latest
        if (text := _text_of(sources)) != known:
            if not all(_is_plain(vars(each)) for each in sources):
                return None
            config = _merge(model, given)
            if _text_of(sources) == text:  # else another thread has changed them meanwhile
                self._latest = text, config
        own = object.__new__(GenerationConfig)
        own.__dict__ = {
            name: value if type(value) in _SCALARS else copy.deepcopy(value)
            for name, value in vars(config).items()
        }
        return own


def _merge(model: Any, given: Any) -> Any:
    return model._prepare_generation_config(given or GenerationConfig())[0]


def _text_of(configs: list[Any]) -> str:
    """It tells 1 from True, as transformers does. Its warnings are worded by the verbosity."""
    return repr([transformers.logging.get_verbosity(), *map(vars, configs)])


def _is_plain(value: Any) -> bool:
    """Whether its `repr` says all of a value."""
    if type(value) in _CONTAINERS:
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in _SCALARS


def _has_no_old_settings(config: Any) -> bool:
    """Whether a model's config has no attribute by the name of a generation setting."""
    if unsupported_reason(check_instance, config, "_get_generation_parameters", "__getattribute__"):
        return False
    names = {*GenerationConfig._get_default_generation_params(), "__getattr__"} - {"use_cache"}
    return all(map(names.isdisjoint, (vars(config), config.attribute_map, *map(vars, type(config).__mro__))))
