"""Stands in for a stack of vLLM's layers while a full decode graph is captured."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import jit
from ...errors import UnsupportedError, first_line, unsupported_reason, warn
from ...models.model import Model
from ...models.parts import Tactics
from ...operands import HostBatch, Projection, State
from ...ops import projection
from ...planner.making import DEFAULT_TOKENS, projections_of
from ...planner.step_planning import StepPlanning, named_plan
from ...spec import GdnSpec
from ...tactics import MAX_TOKENS, Shape, Stock, Tactic
from ..plugin import log_of, patch_points
from . import caches
from .binding import Backbone
from .comparison import check_against_vllm
from .forward import Inputs, forward
from .placeholders import at_real_scale

MAX_VERIFIED = 256  # tokens of a verify step on stock GEMMs
_MAX_REQUESTS = MAX_TOKENS  # as in the largest plain step


class Surroundings(NamedTuple):
    """What a graph adds to our forward."""

    rebound: Callable[[Backbone, HostBatch, list[State]], list[State]]  # the states, from the metadata's
    head: Callable[[Tensor], None]
    on_call: Callable[[str | None], None]  # is told None, or else why vLLM's forward will run


def plan_steps(model: Model, counts: Iterable[int]) -> dict[int, Tactics]:
    """vLLM captures more sizes than a plan has. Each takes the tactics of the next, where they fit it.

    A size is left out if it could not be planned.
    """
    planning, gpu, subjects = StepPlanning(None), jit.gpu_of(model.embedding.device), projections_of(model)
    planning.accept_plan(model.embedding.device)
    planning.measured = []
    planned, tactics = {}, {}
    for count in sorted(counts):
        if (above := min(each for each in DEFAULT_TOKENS if each >= count)) not in planned:
            planned[above] = planning.tactics(model, above)
        misfits = (unsupported_reason(own.check, shape, count, gpu) for shape, own in planned[above].items())
        tactics[count] = planning.tactics(model, count) if any(misfits) else planned[above]
    uses = (
        (use, count, own[shape]) for count, own in tactics.items() if own for shape, use in subjects.items()
    )
    projection.compile_all(uses, gpu)
    if planning.measured and named_plan(None):
        warn("the named plan lacks some of the whole step; make it with `plan MODEL`, without --host")
    return {count: own for count, own in tactics.items() if own and not _expands(own)}


def borrowed(tactics: dict[int, Tactics], lender: Shape, borrower: Projection) -> dict[int, Tactic]:
    """For a projection that no plan has: the tactics of one with as many outputs, where they fit."""
    gpu = jit.gpu_of(borrower.weights[0].device)
    offered = {count: own[lender] for count, own in tactics.items() if own.get(lender, Stock()) != Stock()}
    taken = {
        n: own for n, own in offered.items() if not unsupported_reason(own.check, borrower.shape, n, gpu)
    }
    projection.compile_all(((borrower, *each) for each in taken.items()), gpu)
    return taken


def unplanned_steps(model: Model, counts: Iterable[int]) -> dict[int, Tactics]:
    """The sizes beyond any plan at which verify steps are ours all the same, on stock GEMMs.

    A hybrid's have glue and metadata to save. Experts and quantized weights would take prefill's way.
    """
    is_plain = not model.spec.experts and not any(site.projection.shape.quantized for site in model.linears())
    gains = is_plain and any(isinstance(mixer, GdnSpec) for mixer in model.spec.mixers)
    return {count: {} for count in counts if gains and MAX_TOKENS < count <= MAX_VERIFIED}


def _expands(tactics: Tactics) -> bool:
    """The stock GEMM takes a quantized weight only after it has been expanded, which vLLM's do not need."""
    return any(shape.quantized and own == Stock() for shape, own in tactics.items())


class WholeStep:
    def __init__(self, backbone: Backbone, tactics: Mapping[int, Tactics], config: Any) -> None:
        self.backbone, self._tactics, self._config = backbone, tactics, config
        self._verdicts: dict[int, str | None] = {}  # by width: why ours cannot run

    def check_graph(self, desc: Any) -> None:
        if not desc.uniform_token_count:
            raise UnsupportedError("its requests may have different numbers of tokens")
        if desc.num_tokens not in self._tactics:
            raise UnsupportedError("its projections have no plan of ours at that size")
        if desc.num_reqs > _MAX_REQUESTS:
            raise UnsupportedError(f"it has more than {_MAX_REQUESTS} requests")

    def standing_in(self, width: int, around: Surroundings) -> AbstractContextManager[None]:
        """Inside, a call of the stack runs our forward.

        The class is patched, since a traced stack's `__call__` never reaches its `forward`.
        """
        stack, kind = self.backbone.entry, type(self.backbone.entry)
        stock = kind.__call__

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if module is stack:
                bound = inspect.signature(stack.forward).bind(*args, **kwargs)
                output = self._attempt(width, around, bound.arguments)
                around.on_call(self._verdicts[width])
                if output is not None:
                    return output
            return stock(module, *args, **kwargs)

        return patch_points.replacing(kind, "__call__", call)

    def _attempt(self, width: int, around: Surroundings, arguments: dict[str, Any]) -> Any:
        """None, unless ours has run. What fails does so in the warm-up, whose rows are all padding."""
        from vllm.forward_context import get_forward_context

        if self._verdicts.get(width):
            return None
        try:
            inputs, context = _inputs_of(arguments), get_forward_context()
            batch = caches.read_batch(self.backbone, context, inputs.positions, width)
            states = around.rebound(self.backbone, batch, caches.read_states(self.backbone, context, width))
            if width not in self._verdicts:
                self._compile_ahead(inputs, batch, states)
                alone = self._tactics.get(width, {})
                with at_real_scale(self.backbone.stack, self._config):
                    check_against_vllm(self.backbone, inputs, context, self._config, width, alone)
            tactics = self._tactics[len(batch.places)]
            output = forward(self.backbone, inputs, batch, states, tactics, around.head)
        except Exception as error:  # nothing may stop the engine from starting
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise
            log_of("vllm").debug("specialized-decode cannot run the whole step", exc_info=True)
            self._verdicts[width] = first_line(error)
            return None
        self._verdicts[width] = None
        return output

    def _compile_ahead(self, inputs: Inputs, batch: HostBatch, states: list[State]) -> None:
        """vLLM captures its largest graph first. The kernels of all the others are compiled side by side."""
        if (device := batch.places.device).type != "cuda":
            return
        short, width = replace(self.backbone, model=self.backbone.model.shortened(1)), batch.width
        with jit.compiling(device):
            for count in (each for each in self._tactics if each <= len(batch.places) and each % width == 0):
                few = inputs._replace(**{name: each[:count] for name, each in inputs.given().items()})
                rows = batch._replace(places=batch.places[:count])
                forward(short, few, rows, states[: len(short.model.layers)], self._tactics[count])


def _inputs_of(arguments: dict[str, Any]) -> Inputs:
    arguments |= arguments.pop("kwargs", {})
    for name, value in arguments.items():
        if name not in (*Inputs._fields, "spec_step_idx") and value is not None:
            raise UnsupportedError(f"its layers are given {name}")
    return Inputs(*map(arguments.get, Inputs._fields))  # type: ignore[arg-type]
