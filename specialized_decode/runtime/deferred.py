"""Captures work that runs the host's own code, without ever running that code for nothing."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .blame import blame
from .graphs import Graph, Recorder
from .snapshot import Snapshot

_TRIES = 3  # a module may set itself up in its first calls


class Deferred:
    """`body` runs eagerly until a run leaves the Python state of `roots` as it was. The next run is captured, then replayed.

    `reason` says why it goes on running eagerly, once that is settled.
    """

    def __init__(
        self,
        body: Callable[[], Tensor],
        roots: Sequence[object],
        recorder: Recorder,
        around_capture: Callable[[], contextlib.AbstractContextManager[None]],
        tell: Callable[[str], None],
    ) -> None:
        self._tell = tell
        self._body, self._roots, self._recorder, self._around_capture = body, roots, recorder, around_capture
        self.graph: Graph[Tensor] | None = None
        self.reason: str | None = None
        self._quiet: Snapshot | None = None
        self._tries = 0

    def refresh(self) -> None:
        """Starts again if the state has changed since: another adapter, or a hook's new coefficient."""
        if self._quiet is not None and self._quiet.changed():
            self.graph, self.reason, self._quiet, self._tries = None, None, None, 0

    def run(self) -> Tensor:
        if self.graph is None and self._quiet is not None and self.reason is None:
            self._capture()
        if self.graph is not None:
            self.graph.cuda.replay()
            return self.graph.output
        if self.reason is not None:
            return self._body()
        snapshot, output = Snapshot(self._roots), self._body()
        self._tries += 1
        if not snapshot.changed():
            self._quiet = snapshot
        elif self._tries == _TRIES:
            self._give_up("a hook or a module changes Python state at every step, which a graph would skip")
        return output

    def _capture(self) -> None:
        try:
            with self._around_capture():
                self.graph = self._recorder.record(self._body)
        except (torch.OutOfMemoryError, UnsupportedError):
            raise
        except RuntimeError as error:
            self._give_up(f"its capture failed {blame(error)}")

    def _give_up(self, reason: str) -> None:
        self.reason = reason
        self._tell(f"the decode step runs uncaptured: {reason}")
