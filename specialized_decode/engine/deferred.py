"""Captures work that runs the host's own code, without ever running that code for nothing."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..models.model import Calls
from .blame import blame
from .graphs import Graph, GraphRunner


class Deferred:
    """`body` runs eagerly once, in which its modules may set themselves up.

    The next run is captured, then replayed.

    `reason` says why it goes on running eagerly.
    """

    def __init__(
        self,
        body: Callable[[], Tensor],
        calls: Calls,
        graph_runner: GraphRunner,
        around_capture: Callable[[], contextlib.AbstractContextManager[None]],
        tell: Callable[[str], None],
    ) -> None:
        self._body, self._state, self._graph_runner = body, calls.state, graph_runner
        self._around_capture, self._tell, self._warm = around_capture, tell, False
        self.graph: Graph[Tensor] | None = None
        self.reason: str | None = None
        if calls.uncaptured:
            self._give_up(calls.uncaptured)

    def run(self) -> Tensor:
        if self.graph is None and self._warm and self.reason is None:
            self._capture()
        if self.graph is None:
            self._warm = True
            return self._body()
        self.graph.cuda.replay()
        return self.graph.output

    def _capture(self) -> None:
        if self._state is not None:
            self._state.changed()  # if the first run has changed it, the graph then lasts for this call only
        try:
            with self._around_capture():
                self.graph = self._graph_runner.record(self._body)
        except (torch.OutOfMemoryError, UnsupportedError):
            raise
        except RuntimeError as error:
            self._give_up(f"its capture failed {blame(error)}")

    def _give_up(self, reason: str) -> None:
        self.reason = reason
        self._tell(f"the decode step runs uncaptured: {reason}")
