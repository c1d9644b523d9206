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
from ..errors import InputError, first_line
from ..operands import Projection
from ..ops.eligibility import calls_quant_method
from ..plan import Plan
from ..planner.making import Planner, checked_counts
from ..planner.search import ranked
from ..planner.step_planning import PlanArgument, is_current, named_plan
from ..planner.store import check_covers
from ..tactics import Skinny, SplitK, Tactic

refusals: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # for the report


@dataclass(frozen=True)
class Routed:
    """True if the module is routed. Otherwise `reason` says why not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


def route(module: nn.Module, split_k_tokens: Iterable[int] = (), plan: PlanArgument = None) -> Routed:
    """Makes a BF16 linear module take our projections inside a planned capture.

    Every other call stays its own.

    Without a plan, 1 and 2 tokens take the skinny projection and `split_k_tokens` the split-K one, with
    parameters that are measured now or recalled from the cache. A module that is routed already, or is
    refused, is left as it is.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch module, not {type(module).__name__}")
    counts, given = checked_counts(split_k_tokens, "split_k_tokens"), named_plan(plan)
    if routing.route_of(module) is not None:
        return Routed()
    found = routing.refusal(module) or _method_refusal(module)
    if found is None:
        projection = routing.projection_of(module)
        tactics = _by_rule(projection, counts) if given is None else _by_plan(projection, given)
        if not isinstance(tactics, str):
            routing.install(module, routing.Route(projection.shape, tactics))
            refusals.pop(module, None)
            return Routed()
        found = tactics
    refusals[module] = found
    return Routed(found)


def _by_rule(projection: Projection, split_k_tokens: Iterable[int]) -> dict[int, Tactic] | str:
    planner, tactics = Planner(projection.weights[0].device), {}
    kinds: dict[int, type[Tactic]] = {1: Skinny, 2: Skinny, **dict.fromkeys(split_k_tokens, SplitK)}
    for tokens, kind in kinds.items():
        trials = [
            trial
            for trial in planner.choose([projection], tokens)[projection.shape].trials
            if type(trial.tactic) is kind
        ]
        if not (passed := ranked(trials)):
            return f"no {kind.__name__} tactic takes it at {tokens} tokens" + (
                f": {trials[0].rejected}" if trials else ""
            )
        tactics[tokens] = passed[0].tactic
    return tactics


def _by_plan(projection: Projection, plan: Plan) -> dict[int, Tactic] | str:
    shape, device = projection.shape, projection.weights[0].device
    if not (counts := [tokens for tokens in plan.tokens if (shape, tokens) in plan._choices]):
        return f"the plan has no {shape} projection"
    if not is_current(plan, device):
        planner = Planner(device)
        return {tokens: planner.choose([projection], tokens)[shape].tactic for tokens in counts}
    for tokens in counts:
        check_covers(plan, [shape], tokens, jit.gpu_of(device))
    return {tokens: plan._choices[shape, tokens].tactic for tokens in counts}


@torch.no_grad()
def _method_refusal(module: Any) -> str | None:
    """A method's name does not say what it computes, so it is tried once."""
    if not calls_quant_method(module):
        return None
    weight, name = module.weight, type(module.quant_method).__name__
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(2, weight.shape[1], generator=generator, device=weight.device, dtype=weight.dtype)
    expected = F.linear(x, weight)
    try:
        out = module.quant_method.apply(module, x, None)
        plain = (out.shape, out.dtype) == (expected.shape, expected.dtype)
        plain = plain and bool((out.float() - expected).norm() <= 2**-7 * expected.float().norm())
    except (RuntimeError, TypeError, AttributeError) as error:
        return f"{name}.apply(layer, x, bias) fails: {first_line(error)}"
    if not hasattr(module.quant_method, "__dict__"):
        return f"{name} takes no new attributes"
    return None if plain else f"{name}.apply computes something other than a linear layer"
