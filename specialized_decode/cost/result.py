"""A step's cost against a GPU's peaks, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from .gpus import NAMES, Gpu
from .rounds import Round
from .step import Cost, Stage, Step


def _figure(amount: float) -> str:
    """A number as text, in which only zero reads as zero."""
    return f"{amount:.2g}" if amount < 0.01 else f"{amount:,.2f}"


def _least_us(cost: Cost, gpu: Gpu) -> tuple[float, float]:
    """For its bytes, and for its FLOPs."""
    return cost.bytes / gpu.gbps / 1e3, cost.flops / gpu.tflops / 1e6


@dataclass(frozen=True)
class Roofline:
    """A step's bytes and FLOPs by component. Print it, or take `to_dict()`."""

    _family: str
    _step: Step
    _stage: Stage
    _gpu: Gpu | None
    _measured_us: float | None
    _round: Round | None = None

    def to_dict(self) -> dict[str, Any]:
        stage = self._stage
        result: dict[str, Any] = {
            "components": {name: asdict(cost) for name, cost in stage.components.items()},
            "total": asdict(stage.total),
            "embedding_parameters": stage.embedding_parameters,
            "kv_bytes_per_token": stage.kv_bytes_per_token,
            "state_bytes_per_sequence": stage.state_bytes_per_sequence,
            "stage": stage.index,
            "gpu": self._gpu.name if self._gpu else "unknown",
            **dict.fromkeys(("floor_us", "bound", "mbu", "mfu", "max_tokens_per_second")),
            "tokens_per_second": self._rate(self._measured_us) if self._measured_us else None,
        }
        if self._gpu:
            memory_us, compute_us = _least_us(stage.total, self._gpu)
            result |= {
                "floor_us": max(memory_us, compute_us),
                "bound": "memory" if memory_us >= compute_us else "compute",
                "max_tokens_per_second": self._rate(max(memory_us, compute_us)),
            }
            if self._measured_us:
                result |= {"mbu": memory_us / self._measured_us, "mfu": compute_us / self._measured_us}
        if self._round:
            result["round"] = {
                "drafter": self._round.drafter,
                "draft_tokens": self._step.drafts,
                "plain_steps": self._weighed(stage.total) / self._weighed(self._round.plain),
            }
        return result

    def _rate(self, us: float) -> float:
        """Tokens/s of the whole batch."""
        return self._step.batch * self._step.new_tokens / us * 1e6

    def _weighed(self, cost: Cost) -> float:
        return max(_least_us(cost, self._gpu)) if self._gpu else cost.bytes

    def __str__(self) -> str:
        notes = *self._memory(), *self._limits(), *self._rates(), *self._break_even()
        return "\n".join([self._title(), "", *self._table(), "", *notes])

    __repr__ = __str__

    def _title(self) -> str:
        step, layers = self._step, self._stage.layers
        what = f"prefill of {step.prefill:,} tokens a sequence" if step.prefill else "decode step"
        what = f"verify step of {step.verify:,} tokens a sequence" if step.verify else what
        if self._round:
            what = f"round of {step.drafts} draft{'s' * (step.drafts > 1)} by the {self._round.drafter}"
        weights = [*filter(None, (step.format, "packed" if step.packed else None))]
        what += f" on {' and '.join(weights)} weights" if weights else ""
        title = f"{self._family}: {what}, batch {step.batch:,}, context {step.context:,}"
        if step.tp * step.pp > 1:
            title += f", one GPU of tp={step.tp} x pp={step.pp}"
        if step.pp > 1:
            title += f" (stage {self._stage.index}, the busiest: layers {layers[0]} to {layers[-1]})"
        return title

    def _table(self) -> list[str]:
        total = self._stage.total

        def row(name: str, cost: Cost) -> tuple[str, ...]:
            amounts = (cost.parameters / 1e6, cost.read_bytes / 1e6, cost.write_bytes / 1e6, cost.flops / 1e9)
            return name, str(cost.layers), *map(_figure, amounts), f"{cost.bytes / total.bytes:.0%}"

        rows = [
            ("Component", "Layers", "Parameters (M)", "Read (MB)", "Written (MB)", "GFLOP", "Of bytes"),
            *(row(name, cost) for name, cost in self._stage.components.items()),
            row("total", total),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows
        ]

    def _memory(self) -> list[str]:
        stage, lines = self._stage, []
        if stage.embedding_parameters:
            lines.append(f"Embedding table: {stage.embedding_parameters / 1e6:,.2f} M more parameters")
        if stage.kv_bytes_per_token:
            lines.append(f"Keys and values: {stage.kv_bytes_per_token:,} bytes a token")
        if stage.state_bytes_per_sequence:
            lines.append(f"Recurrent state: {stage.state_bytes_per_sequence / 2**20:,.2f} MiB a sequence")
        return lines

    def _rates(self) -> list[str]:
        result, labels = self.to_dict(), {"max_tokens_per_second": "at most", "tokens_per_second": "measured"}
        rates = "; ".join(f"{label} {result[key]:,.1f}" for key, label in labels.items() if result[key])
        condition = ", if every draft is accepted" if self._round or self._step.verify else ""
        condition += ", with every stage busy" if self._step.pp > 1 else ""
        return [f"Tokens/s{condition}: {rates}"] if rates else []

    def _break_even(self) -> list[str]:
        if not self._round:
            return []
        cost, most = self.to_dict()["round"]["plain_steps"], self._step.drafts + 1
        pays = f"breaks even at {cost:.2f} tokens a round" if cost <= most else "never breaks even"
        return [f"Round: {cost:.2f} plain steps for up to {most} tokens, so it {pays}"]

    def _limits(self) -> list[str]:
        gpu, us, total, result = self._gpu, self._measured_us, self._stage.total, self.to_dict()
        if gpu:
            peaks = f"{gpu.gbps:,g} GB/s, {gpu.tflops:,g} TFLOP/s"
            lines = [
                f"GPU: {gpu.name} ({peaks}); at least {result['floor_us']:,.1f} us, bound by "
                f"{result['bound']}"
            ]
        else:
            lines = [f"GPU: unknown; give its peaks, or one of {', '.join(NAMES)}"]
        if us:
            mbu, mfu = (f"{result[key]:.1%}" if gpu else "unknown" for key in ("mbu", "mfu"))
            rates = (
                f"{total.bytes / us / 1e3:,.0f} GB/s (MBU {mbu}), {total.flops / us / 1e6:,.1f} "
                f"TFLOP/s (MFU {mfu})"
            )
            lines.append(f"Measured: {us:,.1f} us; {rates}")
            if gpu and us < result["floor_us"]:
                lines.append(
                    "That is faster than the peaks allow: check the time's unit, the GPU, the batch "
                    "and the dtypes."
                )
        return lines
