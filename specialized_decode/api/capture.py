"""`capture`: a host's own step as a planned CUDA graph."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..engine.blame import blame
from ..engine.graphs import Graph, GraphRunner, check_allocator
from ..engine.planned import planned_step
from ..errors import InputError, unsupported_reason, warn


class CapturedStep:
    """A step function with its CUDA graph.

    Call it as the step function. `captured` says whether that replays a graph, and `reason` why not.
    """

    def __init__(self, step_fn: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self._step_fn, self._lock = step_fn, threading.Lock()
        leaves, self._structure = pytree.tree_flatten(inputs)
        self._graph: Graph[Any] | None = None
        self.reason: str | None = None
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor)}
        with torch.inference_mode(False):
            self._leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if not torch.cuda.is_available():
            self.reason = "there is no GPU"
        elif len(devices) > 1 or any(device.type != "cuda" for device in devices):
            self.reason = f"its inputs are on {' and '.join(sorted(map(str, devices)))}, not on one GPU"
        elif reason := unsupported_reason(check_allocator, torch.device("cuda")):
            self.reason = reason
        else:
            self._record(next(iter(devices), torch.device("cuda", torch.cuda.current_device())))
        if self.reason:
            warn(f"{getattr(step_fn, '__name__', type(step_fn).__name__)} runs eagerly: {self.reason}")

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def _record(self, device: torch.device) -> None:
        with torch.no_grad(), planned_step():
            try:
                self._graph = GraphRunner(device).record(
                    lambda: self._step_fn(*pytree.tree_unflatten(self._leaves, self._structure)),
                    once=True,
                )
            except RuntimeError as error:
                self.reason = f"its capture failed {blame(error)}"

    @torch.no_grad()
    def __call__(self, *inputs: Any) -> Any:
        if self._graph is None:
            return self._step_fn(*inputs)
        leaves = self._checked(inputs)
        pairs = [
            (static, leaf)
            for static, leaf in zip(self._leaves, leaves, strict=True)
            if isinstance(static, Tensor)
        ]
        with self._lock:
            for static, leaf in pairs:
                static.copy_(leaf)
            self._graph.cuda.replay()
            # Any input may have been changed in place: a custom kernel's write does not show in a tensor's
            # version.
            with torch.inference_mode():
                for static, leaf in pairs:
                    if 0 not in leaf.stride():
                        leaf.data.copy_(static)
            return pytree.tree_map_only(Tensor, Tensor.clone, self._graph.output)

    def _checked(self, inputs: tuple[Any, ...]) -> list[Any]:
        def describe(leaf: Any) -> str:
            return (
                f"{leaf.dtype} {list(leaf.shape)} on {leaf.device}"
                if isinstance(leaf, Tensor)
                else repr(leaf)
            )

        leaves, structure = pytree.tree_flatten(inputs)
        if structure != self._structure:
            raise InputError(
                "the inputs are not as many, or not nested, as those that the step was captured with"
            )
        for index, (static, leaf) in enumerate(zip(self._leaves, leaves, strict=True)):
            if isinstance(static, Tensor) and isinstance(leaf, Tensor):
                same = (static.shape, static.dtype, static.device) == (leaf.shape, leaf.dtype, leaf.device)
            else:
                same = static is leaf or (type(static) is type(leaf) and bool(static == leaf))
            if not same:
                raise InputError(
                    f"input {index} is {describe(leaf)}, but the step was captured with {describe(static)}"
                )
        return leaves


def capture(step_fn: Callable[..., Any], *inputs: Any) -> CapturedStep:
    """Captures `step_fn(*inputs)` as a planned step, without running it.

    A call of the result copies its tensors in and back out, and returns copies of the outputs. Whatever else
    the step uses (weights, caches) is held by address. A step that cannot be captured warns once and runs
    eagerly.
    """
    if not callable(step_fn):
        raise InputError(f"step_fn must be callable, not {type(step_fn).__name__}")
    return CapturedStep(step_fn, inputs)
