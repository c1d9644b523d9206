"""What a layer is made of, beside its mixer: projections and experts that we compute, and modules that we call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..dump.records import Stage
from ..errors import UnsupportedError
from ..operands import ExpertWeights, Norm, Projection, Rows, Segments
from ..ops.experts import expert_bytes, experts
from ..ops.projection import normed, project
from ..ops.stages import Notes, stage
from ..ops.tokens import nominate
from ..tactics import Shape, Stock, Tactic

Tactics = Mapping[Shape, Tactic]  # a shape that is absent stays stock


@dataclass(frozen=True)
class Site:
    """A projection, and the names of the host's linear modules that it reads."""

    operation: str
    modules: tuple[str, ...]
    projection: Projection
    following: Projection | None = field(default=None, kw_only=True)  # the next to run, where that helps to prefetch

    def __call__(
        self, x: Tensor, tactics: Tactics, residual: Tensor | None = None, candidates: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        shape = self.projection.shape
        tactic = tactics.get(shape, Stock())
        following = (self.following, tactics.get(self.following.shape, Stock())) if self.following else None
        with stage(lambda _: Stage(self.operation, self.modules, str(tactic), shape.bytes_read(tactic))):
            return project(
                x, self.projection, tactic, residual=residual, candidates=candidates, chained=True, following=following
            )


@dataclass(frozen=True)
class Called:
    """In the place of a `Site`, or of a whole feed-forward: the host's own modules, with nothing fused into them.

    They get [tokens, 1, features], as in the host's own decode step. Nothing that they take or give is overwritten.
    """

    operation: str
    modules: Mapping[str, nn.Module]
    norm: Norm | nn.Module | None = None
    gated: bool = False
    gives_logits: bool = False  # which keep their own dtype

    def __call__(
        self, x: Tensor, tactics: Tactics, residual: Tensor | None = None, candidates: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        with stage(lambda _: Stage(self.operation, tuple(self.modules), "called")):
            stream = x
            if isinstance(self.norm, nn.Module):
                x = self.norm(given := stream[:, None].clone())[:, 0]
                stream.copy_(given[:, 0])  # a hook may have changed it in place
            else:
                x = normed(x, self.norm)
            outputs = tuple(as_rows(module(x[:, None]), len(x), name) for name, module in self.modules.items())
            if not self.gives_logits:
                outputs = tuple(each.to(stream.dtype) for each in outputs)
            if self.gated:
                outputs = (F.silu(outputs[0]) * outputs[1],)
            if candidates is not None:
                nominate(outputs[0], candidates)
            return outputs if residual is None else (residual + outputs[0],)


def as_rows(output: Any, rows: int, name: str) -> Tensor:
    """What a module of the host's gave, as our kernels take it."""
    output = output[0] if isinstance(output, tuple) and output else output
    if not isinstance(output, Tensor) or output.dim() < 2 or output.shape[:-1].numel() != rows:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UnsupportedError(f"{name} gave {found}, not a row for each of {rows} tokens")
    return output.reshape(rows, -1).contiguous()


def inside_hooks(name: str, module: nn.Module, hidden: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs a decoder layer's forward hooks around our own `forward`. The host, too, passes it one positional argument."""
    args = (hidden[:, None],)
    for before in tuple(module._forward_pre_hooks.values()):
        if (changed := before(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = forward(as_rows(args, len(hidden), name).to(hidden.dtype, copy=True))[:, None]
    for after in tuple(module._forward_hooks.values()):
        if (changed := after(module, args, output)) is not None:
            output = changed
    return as_rows(output, len(hidden), name).to(hidden.dtype, copy=True)


@dataclass(frozen=True)
class Dense:
    gate_up: Site | Called
    down: Site | Called

    def __call__(self, hidden: Tensor, batch: Rows | Segments, tactics: Tactics) -> Tensor:
        (activated,) = self.gate_up(hidden, tactics)
        return self.down(activated, tactics, residual=hidden)[0]


@dataclass(frozen=True)
class Experts:
    module: str
    weights: ExpertWeights

    def __call__(self, hidden: Tensor, batch: Rows | Segments, tactics: Tactics) -> Tensor:
        def describe(notes: Notes) -> Stage:
            tokens = notes.live * batch.width if notes.live and isinstance(batch, Rows) else len(hidden)
            return Stage("experts", (self.module,), None, expert_bytes(self.weights, tokens))

        with stage(describe):
            return experts(hidden, self.weights, batch)
