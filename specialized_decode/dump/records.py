"""What a dump holds. These fields are the JSON format, so they are only ever added to."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

FORMAT = "specialized-decode-dump"
VERSION = 1


@dataclass(frozen=True)
class Stage:
    """What a node was launched for.

    `bytes` is the least that the whole stage must move through device memory.
    """

    operation: str
    modules: tuple[str, ...] = ()
    tactic: str | None = None
    bytes: int | None = None

    @property
    def layer(self) -> int | None:
        found = re.search(r"(?:^|\.)([0-9]+)(?:\.|$)", self.modules[0]) if self.modules else None
        return int(found[1]) if found else None


@dataclass(frozen=True)
class Node:
    """All but `stage` and the times is read back from the graph."""

    kind: str
    kernel: str | None = None
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    shared_bytes: int | None = None
    registers: int | None = None
    stage: int | None = None  # an index into the dump's stages
    start_us: float | None = None
    end_us: float | None = None

    @property
    def label(self) -> str:
        """The kernel's name without its namespaces, template arguments and parameters."""
        name = re.split(
            r"[<(]", (self.kernel or self.kind).removeprefix("void ").replace("(anonymous namespace)", "")
        )[0]
        return name.rpartition("::")[2] or self.kind


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    programmatic: bool


class Span(NamedTuple):
    """A timed node against those that ended before it.

    Over all nodes, `gap_us` and `own_us` add up to the step.
    """

    overlap_us: float  # running, or waiting, beside its predecessors
    gap_us: float  # idle before it started
    own_us: float  # with nothing older still running


@dataclass(frozen=True)
class Dump:
    title: str
    environment: dict[str, Any]
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    stages: tuple[Stage, ...]
    stock: dict[str, str] = field(default_factory=dict)  # why each module stayed stock
    roof_gb_per_s: float | None = None

    def to_dict(self) -> dict[str, Any]:
        data = {"format": FORMAT, "version": VERSION, **asdict(self)}
        for record, node in zip(data["nodes"], self.nodes, strict=True):  # type: ignore[arg-type]
            stage = self.stage_of(node)
            record.update(modules=list(stage.modules), tactic=stage.tactic)
        return data

    def stage_of(self, node: Node) -> Stage:
        return Stage(node.label) if node.stage is None else self.stages[node.stage]

    def timed(self) -> Iterator[tuple[int, float, float]]:
        """Each timed node's index, start and end."""
        for index, node in enumerate(self.nodes):
            if node.start_us is not None and node.end_us is not None:
                yield index, node.start_us, node.end_us

    @property
    def step_us(self) -> float | None:
        return max((end for _, _, end in self.timed()), default=None)

    def spans(self) -> dict[int, Span]:
        spans, busy_until = {}, 0.0
        for index, start, end in sorted(self.timed(), key=lambda timed: timed[2]):
            spans[index] = Span(
                max(0.0, busy_until - start), max(0.0, start - busy_until), end - max(start, busy_until)
            )
            busy_until = end
        return spans
