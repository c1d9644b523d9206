"""Writes a dump as JSON, DOT, CSV, a Perfetto trace and a page.

A module's name is text in each, whatever it holds.
"""

import json
from collections.abc import Callable
from pathlib import Path

from .._files import to_csv, write_atomically
from .page import to_page
from .records import Dump


def to_json(dump: Dump) -> str:
    return json.dumps(dump.to_dict(), indent=1) + "\n"


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return (
        '"'
        + "\\n".join("".join(c if c.isprintable() else " " for c in line) for line in escaped if line)
        + '"'
    )


def to_dot(dump: Dump) -> str:
    lines = [
        "digraph step {",
        f"  label={_quoted(dump.title, 'dashed: programmatic')}; labelloc=t; node [shape=box];",
    ]
    for index, node in enumerate(dump.nodes):
        stage = dump.stage_of(node)
        launch = f"grid {node.grid} block {node.block} cluster {node.cluster}" if node.kernel else ""
        needs = f"{node.shared_bytes} B shared, {node.registers} registers" if node.kernel else ""
        lines.append(
            f"  n{index} [label={_quoted(node.label, *stage.modules, stage.tactic or '', launch, needs)}];"
        )
    lines += [
        f"  n{edge.source} -> n{edge.target}{' [style=dashed]' * edge.programmatic};" for edge in dump.edges
    ]
    if dump.stock:
        reasons = [f"{name} stays stock: {reason}" for name, reason in dump.stock.items()]
        lines += [
            f"  stock{i} [shape=note, label={_quoted(*reasons[i : i + 32])}];"
            for i in range(0, len(reasons), 32)
        ]
    return "\n".join([*lines, "}", ""])


def to_table(dump: Dump) -> str:
    spans, rows = dump.spans(), []
    for index, node in enumerate(dump.nodes):
        stage, span = dump.stage_of(node), spans.get(index)
        row = {
            "node": index,
            "layer": stage.layer,
            "operation": stage.operation,
            "modules": " ".join(stage.modules),
            "tactic": stage.tactic,
        }
        row |= {
            name: "x".join(map(str, value)) if isinstance(value, tuple) else value
            for name, value in vars(node).items()
        }
        rows.append(
            row
            | {
                "stage_bytes": stage.bytes,
                "gap_us": span and round(span.gap_us, 3),
                "own_us": span and round(span.own_us, 3),
            }
        )
    return to_csv(rows)


def to_trace(dump: Dump) -> str:
    """Chrome's trace format.

    Slices of one track may not overlap, so each node takes the first track that is free.
    """
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": dump.title}}
    ]
    free_from: list[float] = []
    for index, start, end in sorted(dump.timed(), key=lambda timed: timed[1]):
        track = next((track for track, time in enumerate(free_from) if time < start), len(free_from))
        free_from[track : track + 1] = [end]
        node, stage = dump.nodes[index], dump.stage_of(dump.nodes[index])
        name = stage.operation if stage.layer is None else f"{stage.layer} {stage.operation}"
        event = {
            "ph": "X",
            "name": name,
            "pid": 1,
            "tid": track + 1,
            "ts": start,
            "dur": round(end - start, 3),
        }
        events.append(event | {"args": vars(node) | vars(stage)})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def write(dump: Dump, folder: Path, stem: str) -> list[Path]:
    """The trace is left out where there are no times.

    The JSON comes last, so where it stands the rest does.
    """
    kinds: dict[str, Callable[[Dump], str]] = {"html": to_page, "dot": to_dot, "csv": to_table}
    kinds |= {"trace.json": to_trace} if dump.step_us is not None else {}
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for suffix, render in (kinds | {"json": to_json}).items():
        paths.append(folder / f"{stem}.{suffix}")
        write_atomically(paths[-1], render(dump).encode(errors="replace"))
    return paths
