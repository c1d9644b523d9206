"""Gives each of a worker's full decode graphs the whole step or else routing, and logs which and why."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ...engine import graphs
from ...errors import first_line
from ...models.parts import Tactics
from ...ops import eligibility
from ...tactics import MAX_TOKENS
from ..plugin import log_of, warnings_to_log
from ..plugin.in_graph import Graphs
from ..plugin.starting import Survey, make_routable, start
from . import known
from .binding import bind
from .whole_step import WholeStep, plan_steps

_UNEVEN = "its requests may have different numbers of tokens"


class Depths:
    """Routing is planned at once if the target has no whole step, and else only when a graph needs it."""

    def __init__(
        self, worker: Any, survey: Callable[[list[nn.Module]], Survey], group: Callable[[], Any]
    ) -> None:
        self._survey, self._group = survey, group
        self._target, self._draft = worker.get_model(), worker.get_draft_model()
        self._unrouted = [each for each in (self._target, self._draft) if each is not None]
        self._steps: dict[nn.Module, WholeStep | str] = dict.fromkeys(self._unrouted, "the target has none")
        tactics: dict[int, Tactics] = {}
        try:
            known.check_config(worker.vllm_config)
            eligibility.check_step_device(worker.device)
            graphs.check_allocator(worker.device)
            counts = {count for count in survey(self._unrouted).counts if 0 < count <= MAX_TOKENS}
            for model in self._unrouted:
                self._steps[model] = ""
                backbone = bind(model, worker.vllm_config.model_config.max_model_len)
                with warnings_to_log("vllm"):
                    tactics = tactics or plan_steps(backbone.model, counts)  # an MTP head has the same shapes
                self._steps[model] = WholeStep(backbone, tactics, worker.vllm_config)
        except Exception as error:  # nothing may stop the engine from starting
            failed = next((model for model, step in self._steps.items() if not step), self._target)
            self._steps[failed] = first_line(error)
        if not isinstance(self._steps[self._target], WholeStep):
            self._route(*self._unrouted)
        elif not make_routable("vllm", lambda: survey(self._unrouted)):
            self._unrouted = []

    def _route(self, *models: nn.Module) -> None:
        if new := [each for each in models if each in self._unrouted]:
            self._unrouted = [each for each in self._unrouted if each not in new]
            start("vllm", self._group, lambda: self._survey(new))

    @contextlib.contextmanager
    def running(self, capture: "Capture", desc: Any) -> Iterator[None]:
        """Around the warm-up of a graph, and around its capture."""
        model, size = self._target if capture.is_target else self._draft, desc.num_tokens
        step = self._steps.get(model, "it runs no model that we know")

        def on_call(reason: str | None) -> None:
            capture.reasons[size] = reason
            if reason:
                self._route(model)

        with contextlib.ExitStack() as stack:
            if size > MAX_TOKENS:
                pass
            elif isinstance(step, WholeStep) and desc.uniform_token_count:
                stack.enter_context(step.standing_in(desc.uniform_token_count, on_call))
            else:
                on_call(_UNEVEN if isinstance(step, WholeStep) else step)
            with capture.routed.running(size):
                yield


class Capture:
    """What became of the full decode graphs of one manager."""

    def __init__(self, title: str, *, is_target: bool) -> None:
        self._title, self.is_target, self.routed = title, is_target, Graphs("vllm", title)
        self.reasons: dict[int, str | None] = {}  # by size: why it has no whole step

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
        for size in by_reason[None]:
            del self.routed.launches[size]
        if beyond := sum(size > MAX_TOKENS for size in self.routed.launches) * bool(by_reason[None]):
            log.info("specialized-decode leaves %d graphs of more than %d tokens stock", beyond, MAX_TOKENS)
        if any(self.reasons.values()) or not by_reason[None]:
            self.routed.report()
