"""`route`: one linear module of any model."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import jit
from ..engine import routing
from ..errors import InputError, UnsupportedError, first_line, unsupported_reason
from ..operands import Projection
from ..ops.eligibility import calls_quant_method
from ..plan import Plan
from ..planner.making import Planner, checked_counts
from ..planner.search import ranked
from ..planner.step_planning import PlanArgument, is_current, named_plan
from ..planner.store import check_covers
from ..tactics import Skinny, SplitK, Tactic

unrouted: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # why, for the report


@dataclass(frozen=True)
class Routed:
    """The result of `route`: true if the module is routed. Otherwise `reason` says why not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def route(module: nn.Module, split_k_tokens: Iterable[int] = (), plan: PlanArgument = None) -> Routed:
    """Makes a BF16 linear module take our projections inside a planned capture.

    Every other call stays its own.

    Without a plan, 1 and 2 tokens take the skinny projection and `split_k_tokens` the split-K one, with
    parameters that are measured now or recalled from the cache. A module that is routed already, or cannot
    be, is left as it is.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch module, not {type(module).__name__}")
    counts, given = checked_counts(split_k_tokens, "split_k_tokens"), named_plan(plan)
    if routing.route_of(module) is not None:
        return Routed()
    if reason := unsupported_reason(_install, module, counts, given):
        unrouted[module] = reason
    else:
        unrouted.pop(module, None)
    return Routed(reason)


def _install(module: nn.Module, split_k_tokens: Iterable[int], plan: Plan | None) -> None:
    routing.check_routable(module)
    if calls_quant_method(module):
        _check_method(module)
    projection = routing.projection_of(module)
    tactics = _by_rule(projection, split_k_tokens) if plan is None else _by_plan(projection, plan)
    routing.install(module, routing.Route(projection.shape, tactics))


def _by_rule(projection: Projection, split_k_tokens: Iterable[int]) -> dict[int, Tactic]:
    planner, tactics = Planner(projection.weights[0].device), {}
    kinds: dict[int, type[Tactic]] = {1: Skinny, 2: Skinny, **dict.fromkeys(split_k_tokens, SplitK)}
    for tokens, kind in kinds.items():
        trials = [
            trial
            for trial in planner.choose([projection], tokens)[projection.shape].trials
            if type(trial.tactic) is kind
        ]
        if not (passed := ranked(trials)):
            rejected = f": {trials[0].rejected}" if trials else ""
            raise UnsupportedError(f"no {kind.__name__} tactic takes it at {tokens} tokens{rejected}")
        tactics[tokens] = passed[0].tactic
    return tactics


def _by_plan(projection: Projection, plan: Plan) -> dict[int, Tactic]:
    shape, device = projection.shape, projection.weights[0].device
    if not (counts := [tokens for tokens in plan.tokens if (shape, tokens) in plan._choices]):
        raise UnsupportedError(f"the plan has no {shape} projection")
    if not is_current(plan, device):
        planner = Planner(device)
        return {tokens: planner.choose([projection], tokens)[shape].tactic for tokens in counts}
    for tokens in counts:
        check_covers(plan, [shape], tokens, jit.gpu_of(device))
    return {tokens: plan._choices[shape, tokens].tactic for tokens in counts}


@torch.no_grad()
def _check_method(module: Any) -> None:
    """Checks that `quant_method.apply` is a linear layer. Its name does not say, so it is tried once."""
    weight, name = module.weight, type(module.quant_method).__name__
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(2, weight.shape[1], generator=generator, device=weight.device, dtype=weight.dtype)
    expected = F.linear(x, weight)
    try:
        out = module.quant_method.apply(module, x, None)
        plain = (out.shape, out.dtype) == (expected.shape, expected.dtype)
        plain = plain and bool((out.float() - expected).norm() <= 2**-7 * expected.float().norm())
    except (RuntimeError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"{name}.apply(layer, x, bias) fails: {first_line(error)}") from error
    if not hasattr(module.quant_method, "__dict__"):
        raise UnsupportedError(f"{name} takes no new attributes")
    if not plain:
        raise UnsupportedError(f"{name}.apply computes something other than a linear layer")
