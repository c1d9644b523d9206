"""Keeps the graphs of a model that we do not know, and judges whether it can have any."""

from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn
from transformers import cache_utils

from ..errors import UnsupportedError, first_line
from ..models.binding import BindingError
from ..models.parts import Tactics
from ..models.reading import WHOLE
from ..ops import eligibility
from ..runtime import routing
from ..runtime.blame import blame
from ..runtime.graphs import Recorder
from ..runtime.snapshot import Snapshot
from ..runtime.state import KEPT_BYTES
from ..runtime.turns import Turns
from . import caches
from .host_step import Form, HostStep
from .planning import StepPlanning

_KEPT_STEPS = 8
_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def cache_refusal(cache: Any) -> str | None:
    if reason := caches.kind_refusal(cache):
        return reason
    odd = [layer for layer in cache.layers if type(layer) not in _ATTENTION_LAYERS or getattr(layer, "record_past", False)]
    return f"its cache has a {type(odd[0]).__name__}" if odd else None


def _model_refusal(model: Any, modules: dict[str, nn.Module], like: torch.Tensor) -> str | None:
    kind = type(model)
    if not getattr(model, "_can_compile_fullgraph", False) or model.config.is_encoder_decoder:
        return f"{kind.__name__} is of no known family, and is no causal model that works with a static cache"
    for name in ("generate", "_sample", "_prefill", "_update_model_kwargs_for_generation"):
        if getattr(kind, name) is not getattr(transformers.GenerationMixin, name):
            return f"the model has a {name} of its own"
    if any("dynamic" in str(getattr(module, "rope_type", "")) for module in modules.values()):
        return "its rope is dynamic"
    if model.training and model.is_gradient_checkpointing:
        return "it is in training mode, with gradient checkpointing"
    return (
        eligibility.placement_refusal(modules, like)
        or eligibility.global_hook_refusal()
        or cache_refusal(cache_utils.DynamicCache(config=model.config))
    )


class HostEngine:
    """Its steps are warmed up and timed on scratch tokens, which no hook should see; so a hooked model has none."""

    def __init__(self, model: Any, planning: StepPlanning) -> None:
        modules = dict(model.named_modules())
        if not any(True for _ in model.parameters()):
            raise BindingError.of({WHOLE: "it has no parameters"})
        like = eligibility.activations_of(model, model)
        if reason := _model_refusal(model, modules, like):
            raise BindingError.of({WHOLE: reason})
        if patched := {name or WHOLE: found for name, module in modules.items() if (found := eligibility.patch_refusal(module))}:
            raise BindingError.of(patched)
        self.model, self.device, self._planning = model, like.device, planning
        self.on_gpu, self.turns = like.is_cuda, Turns(like.device)
        linear = {name: module for name, module in modules.items() if eligibility.is_linear(module)}
        judge = routing.refusal if self.on_gpu else lambda module: eligibility.linear_refusal(module, like.dtype)
        self.reasons = {name: found for name, module in linear.items() if (found := judge(module))}
        self.routed = {name: module for name, module in linear.items() if name not in self.reasons}
        self.tactics: dict[int, Tactics] = {}
        self.runs = Counter[int]()
        self._steps: dict[Form, HostStep] = {}  # the latest last
        self._failures: dict[Form, str] = {}
        self._recorder = Recorder(self.device) if self.on_gpu else None
        self._snapshot = Snapshot([model])

    def is_stale(self) -> bool:
        return self._snapshot.changed() or eligibility.global_hook_refusal() is not None

    def trim(self) -> None:
        while len(self._steps) > _KEPT_STEPS or sum(step.nbytes for step in self._steps.values()) > KEPT_BYTES:
            del self._steps[next(iter(self._steps))]

    def step(self, form: Form) -> HostStep:
        """Raises `UnsupportedError` if the model's step cannot be a graph."""
        if form not in self._steps and form not in self._failures:
            stale = self.is_stale()
            try:
                with torch.random.fork_rng([self.device] if self.on_gpu else []):
                    self._steps[form] = self._build(form)
            except UnsupportedError as error:
                self._failures[form] = str(error)
            if not stale:  # what the warm-up has set up is no change
                self._snapshot = Snapshot([self.model])
        if form not in self._steps:
            raise UnsupportedError(self._failures[form])
        self._steps[form] = self._steps.pop(form)
        return self._steps[form]

    def _build(self, form: Form) -> HostStep:
        model = self.model
        windows = [getattr(layer, "sliding_window", None) for layer in cache_utils.DynamicCache(config=model.config).layers]
        try:
            step = HostStep(model, len(windows), form, self.device)
            snapshot = Snapshot([model])
            step.rehearse()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code may raise anything
            raise UnsupportedError(f"its step fails with a static cache: {first_line(error)}") from error
        if not all(layer.is_initialized for layer in step.layers):
            raise UnsupportedError("some of its layers do not use the cache")
        if snapshot.changed():
            raise UnsupportedError("its step changes Python state, which a graph would skip")
        if step.leaks(windows):
            raise UnsupportedError("its mask does not hide the columns of a static cache that are not in use")
        if self._recorder is None:
            return step
        try:
            Recorder(self.device).record(step.rehearse)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UnsupportedError(f"the capture of its step failed {blame(error)}") from error
        modules = list(self.routed.values())
        if form.rows not in self.tactics:
            key = (type(model).__name__, len(step.layers))
            self.tactics[form.rows] = self._planning.routed_tactics(modules, form.rows, lambda _: step.rehearse(), key)
        step.rehearse()
        step.record(self._recorder, modules, self.tactics[form.rows])
        return step
