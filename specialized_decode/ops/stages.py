"""Notes which stage launched which nodes of a graph. It does nothing unless this thread is making a dump."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from ..dump.records import Stage
from ..jit.graphs import node_count


class Notes:
    """Of one capture. Where they are known: the length of its sequences, and how many of them are not
    padding.
    """

    def __init__(self, context: int | None = None, live: int | None = None) -> None:
        self.context, self.live = context, live
        self.stages: list[Stage] = []
        self.owners: dict[int, int] = {}  # the stage of each node
        self.stock: dict[str, str] = {}

    def mark(self) -> int | None:
        return node_count(torch.cuda.current_stream())

    def claim(self, since: int | None, stage: Stage) -> None:
        """Gives `stage` the nodes from a `mark` on, less those that an inner stage has claimed."""
        if since is not None and (
            nodes := [node for node in range(since, self.mark() or 0) if node not in self.owners]
        ):
            self.owners |= dict.fromkeys(nodes, len(self.stages))
            self.stages.append(stage)


class _Current(threading.local):
    notes: Notes | None = None


current = _Current()


@contextlib.contextmanager
def stage(describe: Callable[[Notes], Stage]) -> Iterator[None]:
    notes = current.notes
    since = notes.mark() if notes else None
    yield
    if notes:
        notes.claim(since, describe(notes))
