"""Gives each of a worker's full decode graphs the whole step or else routing, and logs which and why."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from ...engine import graphs
from ...errors import UnsupportedError, first_line, unsupported_reason
from ...models.model import Model
from ...models.parts import Tactics
from ...operands import HostBatch, State
from ...ops import eligibility
from ...tactics import MAX_TOKENS, Stock
from ..plugin import log_of, warnings_to_log
from ..plugin.in_graph import Graphs
from ..plugin.starting import Survey, make_routable, start
from . import known, runner_inputs
from .binding import Backbone, bind
from .lm_head import TargetHead, route_draft_head
from .placeholders import at_real_scale
from .runner_inputs import GraphShape
from .whole_step import Surroundings, WholeStep, borrowed, plan_steps, unplanned_steps

T = TypeVar("T")


def _or_reason(make: Callable[[], T]) -> T | str:
    try:
        return make()
    except Exception as error:  # nothing may stop the engine from starting
        return first_line(error)


def _log_head(owner: str, sizes: list[int] | str) -> None:
    """Takes the sizes at which it is ours, or else why it is at none."""
    log = log_of("vllm")
    if isinstance(sizes, str):
        log.info("specialized-decode leaves the %s's LM head stock: %s", owner, sizes)
    else:
        log.info("specialized-decode takes the %s's LM head, at sizes %s", owner, ", ".join(map(str, sizes)))


class Depths:
    """Routing is planned at once if the target has no whole step, and else only when a graph needs it."""

    def __init__(
        self, worker: Any, survey: Callable[[list[nn.Module]], Survey], group: Callable[[], Any]
    ) -> None:
        self._survey, self._group, self._runner = survey, group, worker.model_runner
        self._target, self._draft = worker.get_model(), worker.get_draft_model()
        self._unrouted = [each for each in (self._target, self._draft) if each is not None]
        self._tactics: dict[int, Tactics] = {}
        self._head: TargetHead | str = "its layers cannot be routed"
        target = _or_reason(partial(self._target_step, worker))
        draft = (
            "the target has no whole step"
            if isinstance(target, str)
            else _or_reason(partial(self._draft_step, worker))
        )
        self._steps = {True: target, False: draft}  # by whether it is the target's
        if isinstance(target, str):
            self._route(*self._unrouted)
        elif not make_routable("vllm", lambda: survey(self._unrouted)):
            self._unrouted = []
        else:
            self._take_heads(target.backbone.model, worker.vllm_config)

    def _target_step(self, worker: Any) -> WholeStep:
        known.check_config(config := worker.vllm_config)
        eligibility.check_step_device(worker.device)
        graphs.check_allocator(worker.device)
        counts = {*self._survey(self._unrouted).counts}
        backbone = bind(self._target, config.model_config.max_model_len)
        with warnings_to_log("vllm"), at_real_scale(backbone.stack, config):
            self._tactics = plan_steps(backbone.model, (each for each in counts if 0 < each <= MAX_TOKENS))
        self._tactics |= unplanned_steps(backbone.model, counts)
        return WholeStep(backbone, self._tactics, config)

    def _draft_step(self, worker: Any) -> WholeStep:
        """An MTP head's layer has the target's shapes, and so its tactics."""
        config = worker.vllm_config
        backbone = bind(self._draft, config.model_config.max_model_len) if self._draft is not None else None
        if backbone is None or backbone.mtp is None:
            raise UnsupportedError("its drafter is no MTP head")
        (layer,), fc = backbone.model.layers, backbone.mtp.fc.projection
        own = borrowed(self._tactics, layer.linears()[1].projection.shape, fc)
        tactics = {n: {**each, fc.shape: own.get(n, Stock())} for n, each in self._tactics.items()}
        return WholeStep(backbone, tactics, config)

    def _take_heads(self, model: Model, config: Any) -> None:
        self._head = _or_reason(partial(TargetHead, self._target, model, self._tactics, config))
        if self._draft is not None:
            taken = _or_reason(partial(route_draft_head, self._draft, model, self._tactics, config))
            _log_head("draft", taken)

    def _route(self, *models: nn.Module) -> None:
        if new := [each for each in models if each in self._unrouted]:
            self._unrouted = [each for each in self._unrouted if each not in new]
            start("vllm", self._group, lambda: self._survey(new))

    def captured(self, capture: "Capture", manager: Any) -> None:
        """After all of a manager's graphs."""
        runner_inputs.skip_metadata(self._runner, manager, capture.without_metadata(), capture.heads)

    @contextlib.contextmanager
    def running(self, capture: "Capture", desc: Any) -> Iterator[None]:
        """Around the warm-up of a graph, and around its capture."""
        model, size = self._target if capture.is_target else self._draft, desc.num_tokens
        step, shape = self._steps[capture.is_target], runner_inputs.shape_of(desc)

        def on_call(reason: str | None) -> None:
            if not reason:
                capture.reasons[size] = None
                return
            capture.metadata_reasons.pop(shape, None)
            capture.heads.pop(shape, None)
            if size <= MAX_TOKENS:
                capture.reasons[size] = reason
                self._route(model)

        def rebound(backbone: Backbone, batch: HostBatch, states: list[State]) -> list[State]:
            capture.metadata_reasons[shape] = None
            try:
                return runner_inputs.states_from(self._runner, backbone, batch, states)
            except (UnsupportedError, AttributeError, ImportError, LookupError, TypeError) as error:
                capture.metadata_reasons[shape] = first_line(error)
                return states

        def head(stream: Tensor) -> None:
            """Only a step on the runner's buffers is known to have replayed our graph."""
            capture.heads.pop(shape, None)
            if not capture.is_target or capture.metadata_reasons[shape]:
                return
            assert isinstance(step, WholeStep)
            if isinstance(self._head, str):
                capture.head_reason = self._head
            elif reason := unsupported_reason(known.check_passed_on, model, step.backbone.stack):
                capture.head_reason = reason
            elif self._head.run(stream):
                capture.heads[shape] = self._head

        with contextlib.ExitStack() as stack:
            reason = step if isinstance(step, str) else unsupported_reason(step.check_graph, desc)
            if isinstance(step, WholeStep) and not reason:
                around = Surroundings(rebound, head, on_call)
                stack.enter_context(step.standing_in(desc.uniform_token_count, around))
                if not capture.is_target and capture.reasons.get(size, "no warm-up yet") is None:
                    stack.enter_context(runner_inputs.without_draft_metadata(self._runner))
            else:
                on_call(reason)
            with capture.routed.running(size):
                yield


class Capture:
    """What became of the full decode graphs of one manager."""

    def __init__(self, title: str, *, is_target: bool) -> None:
        self._title, self.is_target, self.routed = title, is_target, Graphs("vllm", title)
        self.reasons: dict[int, str | None] = {}  # by size: why it has no whole step
        self.metadata_reasons: dict[GraphShape, str | None] = {}  # of each whole step: why it needs metadata
        self.heads: dict[GraphShape, TargetHead] = {}  # of those that end with ours
        self.head_reason = ""  # why the others of them do not

    def without_metadata(self) -> list[GraphShape]:
        return [shape for shape, reason in self.metadata_reasons.items() if not reason]

    def report(self) -> None:
        log, by_reason = log_of("vllm"), defaultdict[str | None, list[int]](list)
        for size, reason in sorted(self.reasons.items()):
            by_reason[reason].append(size)
        for reason, sizes in by_reason.items():
            which = f"in {self._title}, at sizes {', '.join(map(str, sizes))}"
            if reason is None:
                log.info("specialized-decode runs the whole step %s", which)
            else:
                log.info("specialized-decode only routes %s: %s", which, reason)
        for reason in {*self.metadata_reasons.values()} - {None} if self.is_target else ():
            log.info("specialized-decode lets vLLM build attention metadata and run its LM head: %s", reason)
        if head := sorted({size for size, _ in self.heads}) or self.head_reason:
            _log_head("target", head)
        for size in by_reason[None]:
            del self.routed.launches[size]
        if by_reason[None] and (beyond := sorted(size for size in self.routed.launches if size > MAX_TOKENS)):
            log.info("specialized-decode leaves stock the sizes %s", ", ".join(map(str, beyond)))
        if any(self.reasons.values()) or not by_reason[None]:
            self.routed.report()
