"""Routes a draft model's LM head, which runs inside its graphs, on the tactics of the target's plan.

The target's head runs after its graph. Even as a graph of its own, ours would cost the CPU more there than it
saves the GPU.
"""

from typing import Any

from torch import nn

from ...engine import routing
from ...errors import UnsupportedError
from ...models.parts import Tactics
from ...operands import Projection
from ...planner.search import Subject
from ...tactics import Shape
from ..plugin import in_graph, log_of
from ..plugin.own_gemms import has_own_gemm
from .matrices import tensor_of
from .whole_step import borrowed


def route_draft_head(draft: nn.Module, planned: Shape, tactics: dict[int, Tactics], config: Any) -> list[int]:
    """Gives the token counts that are now ours. `planned` is the target's head, with its norm fused."""
    named = draft.named_modules(remove_duplicate=False)
    head = next((module for name, module in named if name.rpartition(".")[2] == "lm_head"), None)
    if head is None or not routing.is_routed(head) or config.model_config.head_dtype != head.weight.dtype:
        raise UnsupportedError("it is not a plain BF16 matrix")
    if head.weight.shape != (planned.width, planned.inputs):
        raise UnsupportedError("it has not the size of the target's")
    projection, taken = Projection((tensor_of(head, "weight", head.weight),), (None,)), {}
    for count, tactic in sorted(borrowed(tactics, planned, projection).items()):
        if has_own_gemm(head, count):
            continue
        if reason := Subject(projection, count).check(tactic).rejected:
            message = "specialized-decode leaves the draft's LM head stock at size %d: %s"
            log_of("vllm").warning(message, count, reason)
        else:
            taken[count] = tactic
    if not taken:
        raise UnsupportedError("the plan has no tactic that replaces its GEMM")
    in_graph.attach(head, taken)
    return [*taken]
