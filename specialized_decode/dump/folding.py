"""Groups a dump's nodes into stages and layers, and folds the layers that launch the same things."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .records import Dump, Span, Stage


@dataclass(frozen=True)
class Chunk:
    """Neighbouring nodes of one stage."""

    stage: Stage
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class Fold:
    """Layers that are alike, or else the nodes between two layers."""

    layers: tuple[int, ...]
    members: tuple[tuple[Chunk, ...], ...]  # one for each layer

    @property
    def title(self) -> str:
        if not self.layers:
            return ", ".join(dict.fromkeys(run.stage.operation for run in self.members[0]))
        return f"layer{'s' * (len(self.layers) > 1)} {_ranges(self.layers)}"

    def typical(self, position: int, spans: dict[int, Span]) -> Span | None:
        """One stage's mean over the layers. Its overlap is that of its first node."""
        timed = [
            found
            for member in self.members
            if (found := [spans[i] for i in member[position].nodes if i in spans])
        ]
        if not timed:
            return None
        return Span(
            statistics.fmean(run[0].overlap_us for run in timed),
            statistics.fmean(sum(span.gap_us for span in run) for run in timed),
            statistics.fmean(sum(span.own_us for span in run) for run in timed),
        )


def _ranges(numbers: Iterable[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def folds(dump: Dump) -> list[Fold]:
    """In the order of their first nodes."""
    nodes = dump.nodes
    groups = (
        tuple(run)
        for _, run in itertools.groupby(
            range(len(nodes)), lambda i: (nodes[i].stage is None and i + 1, nodes[i].stage)
        )
    )
    runs = [Chunk(dump.stage_of(nodes[group[0]]), group) for group in groups]
    alike = defaultdict[object, list[tuple[int | None, tuple[Chunk, ...]]]](list)
    for layer, group in itertools.groupby(runs, lambda run: run.stage.layer):
        member = tuple(group)
        launches = tuple(
            (run.stage.operation, run.stage.tactic, *((nodes[i].kernel, nodes[i].grid) for i in run.nodes))
            for run in member
        )
        alike[member if layer is None else launches].append((layer, member))
    return [
        Fold(tuple(layer for layer, _ in found if layer is not None), tuple(member for _, member in found))
        for found in alike.values()
    ]
