"""Runs transformers' `generate` with our loop, and spares it the work that is the same at every call."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from transformers import GenerationMixin

from .configs import Configs
from .generation_code import prepares_as_tested

_INSPECTED = ("forward", "prepare_inputs_for_generation")  # for the names of their parameters alone


def named_arguments(generate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to a model's `generate`, all by name."""
    is_usual = getattr(generate, "__func__", None) is GenerationMixin.generate
    signature = _signature_as_method(generate.__func__) if is_usual else inspect.signature(generate)
    arguments = signature.bind(*args, **kwargs).arguments
    arguments |= arguments.pop("kwargs", {})
    return arguments


@functools.lru_cache(maxsize=1)
def _signature_as_method(function: Any) -> inspect.Signature:
    return inspect.signature(MethodType(function, GenerationMixin))


def generate_with(loop: Callable[..., Any], model: Any, configs: Configs, arguments: dict[str, Any]) -> Any:
    """The first argument of `loop` may be a stand-in for the model."""
    vars(loop)["__signature__"] = _names_in(loop.__code__, bound=False)
    receiver = _Receiver(model, configs) if prepares_as_tested(model) else model
    return type(model).generate(receiver, **arguments | {"custom_generate": loop})


class _Receiver:
    """Is `self` to transformers' `generate`. Any method that is not defined here runs on the model."""

    def __init__(self, model: Any, configs: Configs) -> None:
        self._model, self._prepare_generation_config = model, functools.partial(configs.prepared, model)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        return _quick_to_inspect(found) if name in _INSPECTED else found

    def _validate_model_kwargs(self, inputs: dict[str, Any]) -> None:
        type(self._model)._validate_model_kwargs(self, inputs)

    def _supports_logits_to_keep(self) -> bool:
        return type(self._model)._supports_logits_to_keep(self)


def _quick_to_inspect(method: Any) -> Any:
    """The same callable, for which `inspect.signature` finds the names at once if its code decides them."""
    if type(method) is not MethodType:
        return method
    function = inspect.unwrap(method.__func__, stop=lambda each: hasattr(each, "__signature__"))
    if type(function) is not FunctionType or vars(function):
        return method
    quick = functools.partial(method)
    vars(quick)["__signature__"] = _names_in(function.__code__, bound=True)
    return quick


@functools.lru_cache(maxsize=64)
def _names_in(code: CodeType, *, bound: bool) -> inspect.Signature:
    named, *starred = inspect.getargs(code)
    names = [*named[bound and code.co_argcount > 0 :], *filter(None, starred)]
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
