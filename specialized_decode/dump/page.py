"""A dump as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from html import escape
from pathlib import Path

from .folding import Chunk, Fold, folds
from .records import Dump, Span

_COLOURS = 7


def to_page(dump: Dump) -> str:
    page = _Page(dump)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
            'content="width=device-width">',
            '<meta http-equiv="Content-Security-Policy" '
            """content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>{escape(dump.title)}</title>",
            f"<style>{Path(__file__).with_suffix('.css').read_text()}</style>",
            f"<h1>{escape(dump.title)}</h1>",
            page.summary(),
            *map(page.fold, folds(dump)),
            page.stock(),
            "</html>\n",
        ]
    )


def _tag(name: str, text: object, kind: str = "") -> str:
    return (
        f'<{name} class="{kind}">{escape(str(text))}</{name}>'
        if kind
        else f"<{name}>{escape(str(text))}</{name}>"
    )


def _bar(kind: str, start: float, end: float, window: tuple[float, float], title: str) -> str:
    left, right = (
        100 * min(1, max(0, (time - window[0]) / max(window[1] - window[0], 1e-9))) for time in (start, end)
    )
    if right <= left:
        return ""
    return (
        f'<i class="{kind}" style="left:{left:.3f}%;width:{right - left:.3f}%" title="{escape(title)}"></i>'
    )


class _Page:
    def __init__(self, dump: Dump) -> None:
        self.dump, self.spans = dump, dump.spans()
        self.ends = {index: end for index, _, end in dump.timed()}
        self.colours: dict[str, str] = defaultdict(lambda: f"c{len(self.colours) % _COLOURS}")

    def summary(self) -> str:
        dump, step_us = self.dump, self.dump.step_us
        size = sum(stage.bytes or 0 for stage in dump.stages)
        facts = {
            "nodes": str(len(dump.nodes)),
            "programmatic edges": f"{sum(edge.programmatic for edge in dump.edges)} of {len(dump.edges)}",
        }
        if step_us:
            timed = {
                "step": f"{step_us:,.0f} µs",
                "in gaps": f"{sum(span.gap_us for span in self.spans.values()):,.1f} µs",
            }
            timed["moved"] = f"{size / 1e6:,.0f} MB"
            if dump.roof_gb_per_s:
                timed[f"of the roof, {dump.roof_gb_per_s:,.0f} GB/s"] = (
                    f"{size / step_us / 1e3 / dump.roof_gb_per_s:.0%}"
                )
            facts = timed | facts
        parts = [
            _tag("p", ", ".join(f"{key} {value}" for key, value in dump.environment.items()), "quiet"),
            "<dl>"
            + "".join(f"<div>{_tag('dd', value)}{_tag('dt', name)}</div>" for name, value in facts.items())
            + "</dl>",
        ]
        if not step_us:
            return "".join(
                [
                    *parts,
                    _tag(
                        "p", "This graph was read while it was being captured, so it has no times.", "quiet"
                    ),
                ]
            )
        bars = "".join(self.bars(index, (0, step_us), overlap=False) for index in self.spans)
        legend = (
            '<p class="quiet"><b class="c1"></b> own time, with nothing older still running '
            '<b class="c1 early"></b> overlap with earlier nodes <b class="gap"></b> gap. '
            "A node that loads during its overlap can pass the roof in its own time.</p>"
        )
        return "".join([*parts, f'<div class="track whole">{bars}</div>', legend])

    def bars(self, index: int, window: tuple[float, float], *, overlap: bool = True) -> str:
        span, end, stage = self.spans[index], self.ends[index], self.dump.stage_of(self.dump.nodes[index])
        own, colour = end - span.own_us, self.colours[stage.operation]
        name = f"{' '.join(stage.modules) or stage.operation} ({self.dump.nodes[index].label})"
        return (
            (
                _bar(
                    f"{colour} early",
                    own - span.overlap_us,
                    own,
                    window,
                    f"overlap: {span.overlap_us:.1f} µs",
                )
                if overlap
                else ""
            )
            + _bar("gap", own - span.gap_us, own, window, f"gap: {span.gap_us:.1f} µs")
            + _bar(f"{colour} own", own, end, window, f"{name}: {span.own_us:.1f} µs")
        )

    def cost(self, member: tuple[Chunk, ...]) -> float:
        return sum(
            self.spans[i].gap_us + self.spans[i].own_us
            for run in member
            for i in run.nodes
            if i in self.spans
        )

    def fold(self, fold: Fold) -> str:
        total, count = sum(map(self.cost, fold.members)), len(fold.members)
        share = f"{total:,.1f} µs, {total / self.dump.step_us:.0%} of the step" if self.dump.step_us else ""
        each = f"{count} × {total / count:,.1f} µs = " if count > 1 and share else ""  # noqa: RUF001
        middle = sorted(fold.members, key=self.cost)[count // 2]
        parts = [f"<section><h2>{escape(fold.title)} {_tag('small', each + share)}</h2>"]
        parts.append(
            self.table(middle, [fold.typical(position, self.spans) for position in range(len(middle))])
        )
        if count > 1:
            parts.append(
                "<details><summary>Above: the means, and the median layer's timeline. Show all "
                f"{count} layers</summary>"
            )
            for layer, member in zip(fold.layers, fold.members, strict=True):
                alone = Fold((layer,), (member,))
                parts += [
                    _tag("h3", alone.title),
                    self.table(member, [alone.typical(i, self.spans) for i in range(len(member))]),
                ]
            parts.append("</details>")
        return "".join([*parts, "</section>"])

    def table(self, member: tuple[Chunk, ...], spans: list[Span | None]) -> str:
        end = max((self.ends[i] for run in member for i in run.nodes if i in self.ends), default=0)
        window = (end - self.cost(member), end)
        heads = "<th>Stage<th>Launch" + (
            "<th>Timeline<th>Own µs<th>Gap µs<th>MB<th>µs at the roof" if self.spans else "<th>MB"
        )
        rows = []
        for run, span in zip(member, spans, strict=True):
            stage, size = run.stage, "" if run.stage.bytes is None else f"{run.stage.bytes / 1e6:,.1f}"
            names = [*stage.modules[:1], *(name.rpartition(".")[2] for name in stage.modules[1:])]
            cells = [f"<td>{escape(stage.operation)}{_tag('div', ', '.join(names), 'quiet')}"]
            cells.append(f"<td>{escape(stage.tactic or '')}{''.join(map(self.launch, run.nodes))}")
            if self.spans:
                roof = self.dump.roof_gb_per_s
                least = f"{stage.bytes / roof / 1e3:,.1f}" if stage.bytes and roof else ""
                tracks = "".join(
                    f'<div class="track">{self.bars(i, window)}</div>' for i in run.nodes if i in self.spans
                )
                figures = [f"{span.own_us:,.1f}", f"{span.gap_us:,.1f}"] if span else ["", ""]
                cells += [
                    f'<td class="timeline">{tracks}',
                    *(_tag("td", text, "figure") for text in (*figures, size, least)),
                ]
            else:
                cells.append(_tag("td", size, "figure"))
            rows.append(f"<tr>{''.join(cells)}")
        return f'<div class="scrolls"><table><tr>{heads}{"".join(rows)}</table></div>'

    def launch(self, index: int) -> str:
        node = self.dump.nodes[index]
        if node.grid is None or node.block is None:
            return _tag("div", node.label, "quiet")
        grid, block, cluster = (
            "x".join(str(n) for n in size if n > 1) for size in (node.grid, node.block, node.cluster or ())
        )
        text = (
            f"{node.label}: {grid or 1} blocks of "
            f"{block or 1}{f' in clusters of {cluster}' if cluster else ''}, "
        )
        text += f"{(node.shared_bytes or 0) / 1024:.0f} KiB, {node.registers} registers"
        return f'<div class="quiet" title="{escape(node.kernel or "")}">{escape(text)}</div>'

    def stock(self) -> str:
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in self.dump.stock.items():
            by_reason[reason].append(name)
        groups = (
            f"<details>{_tag('summary', f'{len(names)}: {reason}')}"
            f"{_tag('p', ', '.join(names), 'quiet')}</details>"
            for reason, names in by_reason.items()
        )
        return (
            '<section id="stock"><h2>Modules left '
            f"stock</h2>{''.join(groups) or _tag('p', 'None.', 'quiet')}</section>"
        )
