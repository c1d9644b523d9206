"""Plans for the presets' own steps, measured ahead of time.

`python -m bench.ship_plans` makes them for a GPU.

They are matched by the GPU and the shapes alone, so that a new driver or torch costs no planning. Instead of
trusting the versions, each tactic is checked against the reference before it is first used with them.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ..errors import PlanError
from ..jit import Gpu
from ..operands import Projection
from ..ops.projection import compile_all
from ..plan import Plan
from ..tactics import Shape, Stock
from .search import Subject
from .store import Store

FOLDER = Path(__file__).parent / "plans"


def folder_for(gpu: Gpu) -> Path:
    return FOLDER / re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())


def shipped_plan(projections: Mapping[Shape, Projection], tokens: int, store: Store) -> Plan | None:
    plan = unchecked_plans(projections, [tokens], store.gpu).get(tokens)
    return plan if plan and passes_check(plan, projections, tokens, store) else None


def unchecked_plans(shapes: Collection[Shape], counts: Collection[int], gpu: Gpu) -> dict[int, Plan]:
    """For each count that has one, the plan of just these shapes."""
    found: dict[int, Plan] = {}
    for path in sorted(folder_for(gpu).glob("*.json")):
        if len(found) == len(counts):
            break
        try:
            plan = Plan.load(path)
        except PlanError:
            continue
        for tokens in counts if plan._environment.sms == gpu.sms else ():
            if {shape for shape, count in plan._choices if count == tokens} == set(shapes):
                found.setdefault(tokens, plan)
    return found


def passes_check(plan: Plan, projections: Mapping[Shape, Projection], tokens: int, store: Store) -> bool:
    """The store remembers a pass."""
    choices = [plan._choices[shape, tokens] for shape in projections]
    key = "checked", [(choice.shape, choice.tactic) for choice in choices], tokens
    if store.get(key, projections, tokens) is not None:
        return True
    uses = [(projections[each.shape], tokens, each.tactic) for each in choices if each.tactic != Stock()]
    compile_all(uses, store.gpu)
    if any(Subject(projection, tokens).check(tactic).rejected for projection, _, tactic in uses):
        return False
    store.put(key, Plan(store.environment, choices))
    return True
