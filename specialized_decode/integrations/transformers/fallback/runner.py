"""Keeps the graphs of a model that we do not know, and judges whether it can have any."""

import threading
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import cache_utils

from ....cache.manager import KEPT_BYTES
from ....engine import graphs, routing
from ....engine.blame import blame
from ....engine.stream_guard import StreamGuard
from ....errors import UnsupportedError, first_line, unsupported_reason
from ....models.binding import BindingError, checked_autocast
from ....models.parts import Tactics
from ....models.proof import release
from ....models.proof.judge import (
    CHECKPOINTING,
    HOOKED,
    Judge,
    check_global_hooks,
    mixes_tokens,
    unless_pure,
    unproven,
)
from ....models.proof.wrappers import active_hooks
from ....models.reading import WHOLE
from ....ops import eligibility
from ....planner.step_planning import StepPlanning
from .step import FallbackStep, Form

_KEPT_STEPS = 8


def check_cache(cache: Any) -> None:
    attending = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    if odd := [layer for layer in cache.layers if type(layer) not in attending]:
        raise UnsupportedError(f"its cache has a {type(odd[0]).__name__}")


def _check_model(model: Any, modules: dict[str, nn.Module], like: torch.Tensor) -> None:
    kind = type(model)
    if not getattr(model, "_can_compile_fullgraph", False) or model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{kind.__name__} is of no known family, and is no causal model that works with a static cache"
        )
    if reason := release.verdict_on(model).step or release.verdict_on(None).generate:
        raise UnsupportedError(reason)
    for name in ("generate", "_sample", "_prefill", "_update_model_kwargs_for_generation"):
        if getattr(kind, name, None) is not getattr(transformers.GenerationMixin, name, None):
            raise UnsupportedError(f"the model has a {name} of its own")
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in modules.values()):
        raise UnsupportedError("its rope is dynamic")
    graphs.check_allocator(like.device)
    eligibility.check_placement(modules, like)
    check_cache(cache_utils.DynamicCache(config=model.config))


class _Judged:
    """The proof that a graph may hold a model's whole step. Raises `BindingError` if there is none."""

    def __init__(self, model: Any, like: torch.Tensor, pure: bool) -> None:
        modules, judge = dict(model.named_modules()), Judge(pure=pure)
        try:
            autocast = checked_autocast(model, like, judge)
            check_global_hooks(judge.reads)
            for kind in (cache_utils.StaticCache, cache_utils.StaticLayer):
                if reason := judge.proof(kind, "update", "get_mask_sizes").reason:
                    raise UnsupportedError(unproven(reason))
            if active_hooks(model):
                raise UnsupportedError(f"{HOOKED}; remove it")
            _check_model(model, modules, like)
            if any(map(judge.drops_cache, modules.values())):
                raise UnsupportedError(CHECKPOINTING)
        except UnsupportedError as error:
            raise BindingError.of({WHOLE: error.reasons[0]}) from None
        hooks = {name: own for name, module in modules.items() if (own := active_hooks(module))}
        unknown = {
            name: found
            for name, module in modules.items()
            if (found := unsupported_reason(judge.check_known_code, module, wrapped=not name))
        }
        if not pure and (reasons := dict.fromkeys(hooks, HOOKED) | unknown):
            raise BindingError.of({name or WHOLE: unless_pure(found) for name, found in reasons.items()})
        self.autocast, self.signature = like.dtype if autocast else None, (autocast, hooks)
        self.sees_batch = bool(hooks) or any(map(mixes_tokens, modules.values()))
        self.watch, self.new_state = judge.watch(), partial(judge.state, modules.values())


class FallbackRunner:
    """Keeps a model's captured steps.

    They are warmed up and timed on scratch tokens, which the user's code should not see unless it is `pure`.
    """

    def __init__(self, model: Any, planning: StepPlanning, *, pure: bool = False) -> None:
        modules = dict(model.named_modules())
        if not any(True for _ in model.parameters()):
            raise BindingError.of({WHOLE: "it has no parameters"})
        like = eligibility.activations_of(model, model)
        self._judge = partial(_Judged, model, like, pure)
        self._judged = self._judge()
        self.model, self.device, self._planning = model, like.device, planning
        self.on_gpu, self.stream_guard = like.is_cuda, StreamGuard(like.device)
        self.lock = threading.RLock()
        linear = {name: module for name, module in modules.items() if eligibility.is_linear(module)}
        check = routing.check_routable if self.on_gpu else partial(eligibility.check_linear, dtype=like.dtype)
        self.reasons = {
            name: found for name, module in linear.items() if (found := unsupported_reason(check, module))
        }
        self.routed = {name: module for name, module in linear.items() if name not in self.reasons}
        self.tactics: dict[int, Tactics] = {}
        self.runs = Counter[int]()
        self._steps: dict[Form, FallbackStep] = {}  # the latest last
        self._failures: dict[Form, str] = {}
        self._graph_runner = graphs.graph_runner_for(self.device)
        self._state = self._judged.new_state()

    @property
    def sees_batch(self) -> bool:
        return self._judged.sees_batch

    def is_stale(self) -> bool:
        return self._judged.watch.changed() or self._state.changed()

    def still_serves(self) -> bool:
        """Whether the graphs hold for the model as it is now. Raises `BindingError` if it can have none."""
        if self._state.changed():
            return False
        if self._judged.watch.changed():
            if (judged := self._judge()).signature != self._judged.signature:
                return False
            self._judged = judged
        return True

    def give_back(self, step: FallbackStep) -> None:
        """Keeps the step for a later call, if there is room."""
        self._steps[step.form] = step
        while (
            len(self._steps) > _KEPT_STEPS or sum(step.nbytes for step in self._steps.values()) > KEPT_BYTES
        ):
            del self._steps[next(iter(self._steps))]

    def borrow(self, form: Form) -> FallbackStep:
        """A step that no other call has. Raises `UnsupportedError` if the model's step cannot be a graph."""
        if form not in self._steps and form not in self._failures:
            stale = self._state.changed()
            try:
                with torch.random.fork_rng([self.device] if self.on_gpu else []):
                    self._steps[form] = self._build(form)
            except UnsupportedError as error:
                self._failures[form] = str(error)
            if not stale:  # what the warm-up has set up is no change
                self._state = self._judged.new_state()
        if form not in self._steps:
            raise UnsupportedError(self._failures[form])
        return self._steps.pop(form)

    def _build(self, form: Form) -> FallbackStep:
        model = self.model
        windows = [
            getattr(layer, "sliding_window", None)
            for layer in cache_utils.DynamicCache(config=model.config).layers
        ]
        try:
            step = FallbackStep(model, len(windows), form, self.device, self._judged.autocast)
            written, state = [int(layer.cumulative_length) for layer in step.layers], self._judged.new_state()
            step.rehearse()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code may raise anything
            raise UnsupportedError(f"its step fails with a static cache: {first_line(error)}") from error
        if set(written) != {1}:
            raise UnsupportedError(
                "its layers do not each write one layer of the cache; check their layer_idx"
            )
        if state.changed():
            raise UnsupportedError("its step changes Python state, which a graph would skip")
        if step.leaks(windows):
            raise UnsupportedError("its mask does not hide the columns of a static cache that are not in use")
        if self._graph_runner is None or (trial := graphs.graph_runner_for(self.device)) is None:
            return step
        try:
            trial.record(step.rehearse)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UnsupportedError(f"the capture of its step failed {blame(error)}") from error
        modules = list(self.routed.values()) if self.on_gpu else []
        if form.rows not in self.tactics:
            key = (type(model).__name__, len(step.layers))
            self.tactics[form.rows] = self._planning.routed_tactics(
                modules, form.rows, lambda _: step.rehearse(), key
            )
        step.rehearse()
        step.record(self._graph_runner, modules, self.tactics[form.rows])
        return step
