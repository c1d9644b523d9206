"""Linear modules that take a planned tactic while a decode step is being captured, and are their own
otherwise.
"""

import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError, unsupported_reason, warn
from ..kernels._launching import is_aligned
from ..models.model import Calls
from ..models.proof.code import is_restored, prove
from ..operands import Projection
from ..ops import eligibility
from ..ops.projection import prepare, project
from ..tactics import Shape, Stock, Tactic
from .graphs import check_allocator

_ATTRIBUTE = "_specialized_decode_route"
_lending = threading.RLock()


class _Depth(threading.local):
    value = 0


_depth = _Depth()


@contextlib.contextmanager
def active() -> Iterator[None]:
    """Turns routing on for what this thread captures inside."""
    _depth.value += 1
    try:
        yield
    finally:
        _depth.value -= 1


def planned() -> bool:
    """Whether this thread is inside `planned_step`."""
    return _depth.value > 0


def check_routable(module: nn.Module) -> None:
    eligibility.check_linear(module, torch.bfloat16)
    if not eligibility.calls_quant_method(module):
        _check_forward(module)
    projection = projection_of(module)
    (weight,) = projection.tensors
    projection.shape.check()
    eligibility.check_alignment(weight, "weight")
    eligibility.check_device(weight.device)
    check_allocator(weight.device)


def _check_forward(module: nn.Module) -> None:
    own = vars(module).get("forward")
    if not (own is None or isinstance(own, eligibility.Transparent) or is_restored(module, "forward")):
        raise UnsupportedError("its forward has been replaced")
    if reason := prove(type(module), "forward").reason:
        raise UnsupportedError(reason)


def routable(calls: Calls) -> dict[str, nn.Module]:
    """The linear modules that our step reaches by calling the host's: BF16 neighbours, and the base layers of
    adapters.
    """
    inside = (each for name, parent in calls.modules.items() for each in parent.named_modules(prefix=name))
    linear = (
        (name, module)
        for name, module in inside
        if isinstance(module, nn.Linear) and name not in calls.reasons
    )
    return {name: module for name, module in linear if unsupported_reason(check_routable, module) is None}


def projection_of(module: Any) -> Projection:
    return Projection((module.weight,), (getattr(module, "bias", None),))


@dataclass
class Route:
    shape: Shape
    tactics: Mapping[int, Tactic]
    eager: bool = False  # it also takes calls outside a capture
    launches: Counter[int] = field(default_factory=Counter)  # by token count
    latest: Tactic | None = None  # of the last of those
    reason: str | None = None  # why a planned call last stayed stock

    def __call__(self, module: Any, x: Any, bias: Tensor | None) -> Tensor | None:
        """The output, or None for a call that is the module's own."""
        if torch.compiler.is_compiling() or not self._takes(x):
            return None
        if reason := unsupported_reason(check_routable, module):  # it may have changed since it was routed
            return self._stay_stock(reason)
        return self.run(x, module.weight, bias)

    def run(self, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not self._takes(x):
            return None
        if reason := unsupported_reason(self._check_operands, x, weight, bias):
            return self._stay_stock(reason)
        rows = x.detach().reshape(tokens := x.shape[:-1].numel(), -1)
        overlap = tokens > 1 and rows.stride(0) < rows.shape[1]  # the copy engine takes no such rows
        if overlap or not is_aligned(rows, 8):
            rows = rows.clone(memory_format=torch.contiguous_format)
        (out,) = project(rows, Projection((weight,), (bias,)), self.tactics[tokens])
        self.launches[tokens] += 1
        self.latest = self.tactics[tokens]
        return out.view(*x.shape[:-1], -1)

    def _takes(self, x: Any) -> bool:
        if not (planned() and isinstance(x, Tensor) and x.dim()):
            return False
        when = self.eager or (x.is_cuda and torch.cuda.is_current_stream_capturing())
        return when and self.tactics.get(x.shape[:-1].numel(), Stock()) != Stock()

    def _check_operands(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        for role, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None:
                eligibility.check_tensor(tensor, role, (torch.bfloat16,))
        if weight.shape != (self.shape.width, self.shape.inputs):
            raise UnsupportedError(f"its weight has become {list(weight.shape)}")
        if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
            raise UnsupportedError("the bias does not match its weight")
        if (x.dtype, x.device, x.shape[-1]) != (weight.dtype, weight.device, weight.shape[1]):
            raise UnsupportedError(
                f"its input is {eligibility.name_of(x.dtype)} {list(x.shape)} on {x.device}"
            )
        if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != torch.bfloat16:
            raise UnsupportedError("autocast asks for another dtype")
        eligibility.check_alignment(weight, "weight")

    def _stay_stock(self, reason: str) -> Tensor | None:
        if reason != self.reason:
            warn(f"a routed {self.shape} linear module stays stock: {reason}")
        self.reason = reason
        return None


class _Forward(eligibility.Transparent):
    """A routed module's `forward`.

    An object, not a closure, so that a copy of the module gets a forward of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, input: Tensor) -> Tensor:
        module: Any = self.module
        out = vars(module)[_ATTRIBUTE](module, input, module.bias) if _ATTRIBUTE in vars(module) else None
        return type(module).forward(module, input) if out is None else out


class _Apply:
    """A routed `quant_method.apply`. It is set on the host's own method object, whose identity and class the
    host checks.

    Layers may share that object.
    """

    def __init__(self, method: Any) -> None:
        self.method, self.layers = method, 0
        self.replaced: Callable[..., Tensor] | None = vars(method).get("apply")

    def __call__(self, layer: nn.Module, x: Tensor, *rest: Any, **named: Any) -> Tensor:
        route = vars(layer).get(_ATTRIBUTE)
        if route is not None and len(rest) + len(named) <= 1 and named.keys() <= {"bias"}:
            out = route(layer, x, next(iter([*rest, *named.values()]), None))
            if out is not None:
                return out
        own = self.replaced or inspect.getattr_static(type(self.method), "apply").__get__(self.method)
        return own(layer, x, *rest, **named)


def route_of(module: nn.Module) -> Route | None:
    return vars(module).get(_ATTRIBUTE)


def is_routed(module: nn.Module) -> bool:
    """Whether a module has a route. `torch.compile` can trace this."""
    return getattr(module, _ATTRIBUTE, None) is not None


def attach(module: nn.Module, route: Route) -> None:
    """Gives a module its route and patches nothing. That is enough for a host whose own patch point calls the
    route.
    """
    vars(module)[_ATTRIBUTE] = route


def install(module: Any, route: Route) -> None:
    """Routes a module that has passed `check_routable`."""
    for tokens, tactic in route.tactics.items():
        # A host may add the bias itself, and then passes none.
        for bias in {
            getattr(module, "bias", None),
            *([None] if eligibility.calls_quant_method(module) else []),
        }:
            prepare(Projection((module.weight,), (bias,)), tokens, tactic)
    uninstall(module)
    attach(module, route)
    if eligibility.calls_quant_method(module):
        if not isinstance(module.quant_method.apply, _Apply):
            module.quant_method.apply = _Apply(module.quant_method)
        module.quant_method.apply.layers += 1
    else:
        module.forward = _Forward(module)


def uninstall(module: Any) -> None:
    if vars(module).pop(_ATTRIBUTE, None) is None:
        return
    if isinstance(vars(module).get("forward"), _Forward):
        del module.forward
    if isinstance(apply := getattr(getattr(module, "quant_method", None), "apply", None), _Apply):
        apply.layers -= 1
        if not apply.layers:
            del module.quant_method.apply
            if apply.replaced is not None:
                module.quant_method.apply = apply.replaced


@contextlib.contextmanager
def lent(modules: Collection[nn.Module], tokens: int, tactics: Mapping[Shape, Tactic]) -> Iterator[None]:
    """Routes these modules for this thread's block alone, captured or not, so that an eager step gives its
    graph's bits.
    """
    if not modules:
        yield
        return
    with _lending, active():
        before = {module: route_of(module) for module in modules}
        try:
            for module in before:
                shape = projection_of(module).shape
                install(module, Route(shape, {tokens: tactics.get(shape, Stock())}, eager=True))
            yield
        finally:
            for module, route in before.items():
                uninstall(module)
                if route is not None:
                    install(module, route)
