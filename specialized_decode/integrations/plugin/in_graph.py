"""What runs inside an engine's decode graphs: our projections and our GDN kernel, between kernels that are
not ours.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import jit
from ...engine import routing
from ...engine.planned import planned_step
from ...errors import Error, first_line
from ...ops.host_gdn import gdn_decode
from ...tactics import Shape, Tactic
from . import log_of, warnings_to_log

_HEADS_AN_SM = (
    2  # with more rows, the state's bytes are all that counts, and the engines' kernels move them as fast
)

# The custom op has only its tensors to go by, so a route belongs to a weight's size, not to a layer.
_routes: dict[tuple[torch.device, torch.Size], routing.Route] = {}
_gdn_launches = Counter[str]()  # by engine


def shape_of(layer: nn.Module) -> Shape:
    """A layer's shape without the bias, which only some ranks add, and which costs no time."""
    outputs, inputs = routing.projection_of(layer).weights[0].shape
    return Shape((outputs,), inputs)


def attach(layer: nn.Module, tactics: Mapping[int, Tactic]) -> None:
    (weight,) = routing.projection_of(layer).tensors
    route = _routes.setdefault((weight.device, weight.shape), routing.Route(shape_of(layer), {}, eager=True))
    route.tactics = {**route.tactics, **tactics}
    routing.attach(layer, route)


def routed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    route = _routes.get((weight.device, weight.shape))
    return None if route is None else route.run(x, weight, bias)


def _traced_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = routed(x, weight, bias) if routing.planned() else None
    return F.linear(x, weight, bias) if out is None else out


# An engine traces a model once for all token counts, which would freeze a branch in Python. A long prefill
# calls this op outside any graph, so it is defined without the layers of Python that `custom_op` puts around
# each call.
_OP = "specialized_decode::linear"
torch.library.define(_OP, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl(_OP, "default", _traced_linear)
torch.library.register_fake(_OP, lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def linear(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """The output, or None for a call that is the engine's own."""
    tracing = torch.compiler.is_compiling()
    if not ((tracing or routing.planned()) and routing.is_routed(layer) and isinstance(x, Tensor)):
        return None
    return (torch.ops.specialized_decode.linear if tracing else routed)(x, layer.weight, bias)


def wrapping_linear(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The wrapper for the `apply` of a method class, which both engines have."""

    def apply(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = linear(layer, x, bias)
        return stock(method, layer, x, bias) if out is None else out

    return apply


def gdn(engine: str, qkv: Tensor, a: Tensor, b: Tensor, **operands: Any) -> bool:
    """Runs `gdn_decode` in a planned graph, where the kernel is the faster and takes these tensors.

    Gives whether it has.
    """
    if not routing.planned() or a.numel() > _HEADS_AN_SM * jit.gpu_of(a.device).sms:
        return False
    try:
        gdn_decode(qkv, a, b, layout="vk", **operands)
    except Error as error:  # raised before anything is launched
        _say_once(engine, first_line(error))
        return False
    _gdn_launches[engine] += 1
    return True


@functools.cache
def _say_once(engine: str, reason: str) -> None:
    log_of(engine).warning("specialized-decode leaves GDN stock: %s", reason)


class Graphs:
    """The launches of ours in the decode graphs of one capture."""

    def __init__(self, engine: str, title: str) -> None:
        self._engine, self._title = engine, title
        self.launches: dict[int, tuple[int, int]] = {}  # by the graph's size: projections, GDN

    @contextlib.contextmanager
    def running(self, size: int) -> Iterator[None]:
        """Counts our launches around a warm-up, which loads our kernels, and around the capture. The last run
        counts.
        """
        projections, mixers = _totals()
        with planned_step(), warnings_to_log(self._engine):
            yield
        now = _totals()
        self.launches[size] = (now[0] - projections, now[1] - mixers)

    def report(self) -> None:
        log = log_of(self._engine)
        graphs = ", ".join(
            f"{size}: {ours[0]}+{ours[1]}" for size, ours in sorted(self.launches.items()) if any(ours)
        )
        if graphs:
            stock = sum(not any(ours) for ours in self.launches.values())
            rest = f"; {stock} other graph{'s' * (stock > 1)}: none" if stock else ""
            log.info(
                "specialized-decode routed, by size (projections+GDN), in %s: %s%s", self._title, graphs, rest
            )
        else:
            log.warning(
                "specialized-decode routed nothing in the %d full decode graphs of %s",
                len(self.launches),
                self._title,
            )


def _totals() -> tuple[int, int]:
    return sum(route.launches.total() for route in _routes.values()), _gdn_launches.total()
