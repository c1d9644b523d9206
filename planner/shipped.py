"""Plans for the presets' own steps, measured ahead of time.

`python -m bench.ship_plans` makes them for a GPU.

They are matched by the GPU and the shapes alone, so that a new driver or torch costs no planning. Instead of
trusting the versions, each tactic is checked against the reference before it is first used with them.
"""

import re
from collections.abc import Mapping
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
TOKENS = (1, 2, 4, 8)  # the counts of low-latency use


def folder_for(gpu: Gpu) -> Path:
    return FOLDER / re.sub(r"[^a-z0-9]+", "-", gpu.name.lower())


def shipped_plan(projections: Mapping[Shape, Projection], tokens: int, store: Store) -> Plan | None:
    gpu = store.gpu
    for path in sorted(folder_for(gpu).glob("*.json")):
        try:
            plan = Plan.load(path)
        except PlanError:
            continue
        if plan._environment.sms == gpu.sms and {
            shape for shape, count in plan._choices if count == tokens
        } == set(projections):
            uses = [
                (projection, tokens, plan._choices[shape, tokens].tactic)
                for shape, projection in projections.items()
            ]
            key = "checked", [(projection.shape, tactic) for projection, _, tactic in uses], tokens
            if store.get(key, projections, tokens) is None:
                compile_all(uses, gpu)
                ours = (use for use in uses if use[2] != Stock())
                if any(Subject(projection, tokens).check(tactic).rejected for projection, _, tactic in ours):
                    return None
                store.put(
                    key, Plan(store.environment, [plan._choices[shape, tokens] for shape in projections])
                )
            return plan
    return None
