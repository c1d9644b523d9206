"""`planned_step`: what a host puts around its capture."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..dump.records import Stage
from ..errors import unsupported_reason
from ..ops.eligibility import calls_quant_method
from ..ops.stages import current
from ..tactics import Stock
from . import dumping, routing


@contextlib.contextmanager
def planned_step() -> Iterator[None]:
    """Marks what this thread captures inside as a planned decode step.

    It nests, and changes nothing that runs eagerly.
    """
    with contextlib.ExitStack() as stack:
        if current.notes is None:
            stack.enter_context(dumping.if_asked("A host's planned step"))
            if current.notes is not None:
                stack.enter_context(_modules_as_stages())
        stack.enter_context(routing.active())
        yield


@contextlib.contextmanager
def _modules_as_stages() -> Iterator[None]:
    """While a dump is being made, gives each node to the innermost module that launched it."""
    calls: list[tuple[int | None, int]] = []
    names: dict[nn.Module, str] = {}
    mine = current.__dict__  # this thread's; the hooks run in every thread

    def launches(module: nn.Module) -> int:
        route = routing.route_of(module)
        return route.launches.total() if route else 0

    def enter(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and current.__dict__ is mine and current.notes:
            if module not in names:
                names.update(
                    {
                        each: name or type(each).__name__
                        for name, each in module.named_modules()
                        if each not in names
                    }
                )
            calls.append((current.notes.mark(), launches(module)))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or current.__dict__ is not mine or not current.notes or not calls:
            return
        (since, before), tactic, size = calls.pop(), None, None
        if since is not None and (isinstance(module, nn.Linear) or calls_quant_method(module)):
            route = routing.route_of(module)
            tactic, size = str(Stock()), route.shape.weight_bytes if route else None
            if route and launches(module) > before:
                tactic = str(route.latest)
            else:
                current.notes.stock[names[module]] = _stock_reason(module, route)
        current.notes.claim(since, Stage(type(module).__name__, (names[module],), tactic, size))

    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


def _stock_reason(module: nn.Module, route: routing.Route | None) -> str:
    if route is None:
        return unsupported_reason(routing.check_routable, module) or "it is not routed"
    ours = sorted(tokens for tokens, tactic in route.tactics.items() if tactic != Stock())
    return route.reason or f"it is routed at {ours} tokens only"
