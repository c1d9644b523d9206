"""What a layer is made of, beside its mixer: projections and experts that we compute, and modules that we
call.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..dump.records import Stage
from ..errors import UnsupportedError
from ..operands import DecodeMetadata, ExpertWeights, Norm, PrefillMetadata, Projection
from ..ops.experts import expert_bytes, experts
from ..ops.projection import normed, project
from ..ops.stages import Notes, stage
from ..ops.tokens import partial_argmax
from ..tactics import Shape, Stock, Tactic

Tactics = Mapping[Shape, Tactic]  # a shape that is absent stays stock

_one_sequence = ContextVar("one_sequence", default=False)


@dataclass(frozen=True)
class FusedLinear:
    """A projection, and the names of the host's linear modules that it reads."""

    operation: str
    modules: tuple[str, ...]
    projection: Projection
    following: Projection | None = field(
        default=None, kw_only=True
    )  # the next to run, where that helps to prefetch
    # The weight of each output, where the launch has them in another order.
    order: tuple[int, ...] = field(default=(), kw_only=True)

    def __call__(
        self,
        x: Tensor,
        tactics: Tactics,
        residual: Tensor | None = None,
        candidates: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        shape = self.projection.shape
        if x.shape[1] != shape.inputs:
            raise UnsupportedError(f"{self.modules[0]} takes {shape.inputs} features, not {x.shape[1]}")
        tactic = self.tactic_in(tactics)
        following = (self.following, tactics.get(self.following.shape, Stock())) if self.following else None
        with stage(lambda _: Stage(self.operation, self.modules, str(tactic), shape.bytes_read(tactic))):
            outputs = project(
                x,
                self.projection,
                tactic,
                residual=residual,
                candidates=candidates,
                out=out,
                chained=True,
                following=following,
            )
        return self.in_order(outputs)

    def tactic_in(self, tactics: Tactics) -> Tactic:
        return tactics.get(self.projection.shape, Stock())

    def in_order(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Puts a launch's outputs as the mixer takes them."""
        return tuple(outputs[index] for index in self.order) or outputs


@dataclass(frozen=True)
class ModuleFallback:
    """The host's own modules, in the place of a `FusedLinear`, of a whole feed-forward or of the embedding.

    Nothing is fused into them, and nothing that they take or give is overwritten.
    """

    operation: str
    modules: Mapping[str, nn.Module]
    widths: tuple[int | None, ...]  # of their outputs, where a kernel counts on one
    norm: Norm | nn.Module | None = None
    gated: bool = False
    gives_logits: bool = False  # which keep their own dtype
    autocast: bool = False  # a trainer's wrapper turns it on

    def __call__(
        self, x: Tensor, tactics: Tactics, residual: Tensor | None = None, candidates: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        with stage(lambda _: Stage(self.operation, tuple(self.modules), "called")):
            stream = x
            if isinstance(self.norm, nn.Module):
                with _autocast(stream, self.autocast):
                    x = _as_rows(self.norm(given := _as_batch(stream).clone()), stream.shape, "a norm")
                stream.copy_(given.view_as(stream))  # a hook may have changed it in place
            else:
                x = normed(x, self.norm)
            outputs = self.outputs(x, stream)
            if self.gated:
                outputs = (F.silu(outputs[0]) * outputs[1],)
            if candidates is not None:
                partial_argmax(outputs[0], candidates)
            return outputs if residual is None else (residual + outputs[0],)

    def outputs(self, x: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the modules alone, in the dtype of `like`."""
        with _autocast(like, self.autocast):
            found = [module(_as_batch(x)) for module in self.modules.values()]
        rows = map(_as_rows, found, ((len(x), width) for width in self.widths), self.modules)
        return tuple(each if self.gives_logits else each.to(like.dtype) for each in rows)


@dataclass(frozen=True)
class Hooks:
    """A decoder layer's forward hooks, which run around our own layer.

    The host, too, passes it one positional argument.
    """

    name: str
    module: nn.Module
    autocast: bool

    def __call__(self, hidden: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        module, args = self.module, (_as_batch(hidden),)
        with _autocast(hidden, self.autocast):
            for before in tuple(module._forward_pre_hooks.values()):
                if (changed := before(module, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
        output = _as_batch(forward(_as_rows(args, hidden.shape, self.name).to(hidden.dtype, copy=True)))
        with _autocast(hidden, self.autocast):
            for after in tuple(module._forward_hooks.values()):
                if (changed := after(module, args, output)) is not None:
                    output = changed
        return _as_rows(output, hidden.shape, self.name).to(hidden.dtype, copy=True)


@contextlib.contextmanager
def one_sequence() -> Iterator[None]:
    """Gives the host's code [1, tokens, features] inside, as in its own prefill, and else [tokens, 1,
    features].
    """
    token = _one_sequence.set(True)
    try:
        yield
    finally:
        _one_sequence.reset(token)


def _as_batch(rows: Tensor) -> Tensor:
    return rows.unsqueeze(0 if _one_sequence.get() else 1)


def _as_rows(output: Any, shape: tuple[int | None, ...], name: str) -> Tensor:
    """What the host's code gave, as our kernels take it."""
    output, (rows, width) = output[0] if isinstance(output, tuple) and output else output, shape
    if not isinstance(output, Tensor) or output.dim() < 2 or output.shape[:-1].numel() != rows:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UnsupportedError(f"{name} gave {found}, not a row for each of {rows} tokens")
    if width not in (None, output.shape[-1]):
        raise UnsupportedError(f"{name} gave {output.shape[-1]} features, not {width}")
    return output.reshape(-1, output.shape[-1]).contiguous()


def _autocast(like: Tensor, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Autocast to the dtype of `like`, without torch's cache of cast weights, which a graph would outlive."""
    return (
        torch.autocast(like.device.type, like.dtype, cache_enabled=False)
        if enabled
        else contextlib.nullcontext()
    )


@dataclass(frozen=True)
class Dense:
    gate_up: FusedLinear | ModuleFallback
    down: FusedLinear | ModuleFallback

    def __call__(self, hidden: Tensor, batch: DecodeMetadata | PrefillMetadata, tactics: Tactics) -> Tensor:
        (activated,) = self.gate_up(hidden, tactics)
        return self.down(activated, tactics, residual=hidden)[0]


@dataclass(frozen=True)
class Experts:
    module: str
    weights: ExpertWeights

    def __call__(self, hidden: Tensor, batch: DecodeMetadata | PrefillMetadata, tactics: Tactics) -> Tensor:
        def describe(notes: Notes) -> Stage:
            tokens = (
                notes.live * batch.width if notes.live and isinstance(batch, DecodeMetadata) else len(hidden)
            )
            return Stage("experts", (self.module,), None, expert_bytes(self.weights, tokens))

        with stage(describe):
            return experts(hidden, self.weights, batch)
