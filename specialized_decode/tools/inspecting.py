"""What `dump` does with a model: one planned step, read back, timed and compared."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ..dump.records import Dump
from ..engine import dumping
from ..engine.decode import DecodeStep
from ..engine.graphs import GraphRunner
from ..engine.model_runner import ModelRunner
from ..errors import UnsupportedError, unsupported_reason
from ..models.binding import bind_wholly
from ..plan import Plan
from ..planner.roof import roof_gb_per_s
from ..planner.step_planning import StepPlanning
from ..planner.store import environment_of
from .comparing import Check, compare
from .tracing import with_times

_SPARE_TOKENS = 32  # for the compared step and the timed replays


class Inspection:
    """A step to dump or compare: `batch` sequences of random tokens, whose next step attends over `context`
    of them.

    With a `width` above 1, that is a verify step.
    """

    def __init__(
        self,
        host: Any,
        plan: Plan | None,
        batch: int,
        context: int,
        *,
        width: int = 1,
        pack_weights: bool = False,
    ) -> None:
        bind_wholly(host)
        self._runner = runner = ModelRunner(
            host, StepPlanning(plan), batch, batch * (context + _SPARE_TOKENS), pack_weights=pack_weights
        )
        if width > 1 and (reason := unsupported_reason(runner.model.check_verifiable)):
            raise UnsupportedError(f"drafts cannot be verified: the model {reason}")
        self._context, self._width = context, width
        ids = torch.randint(
            runner.model.spec.vocabulary,
            (batch, context - 1 + width),
            generator=torch.Generator().manual_seed(0),
        )
        with runner.session():
            self._slots, self._drafts = runner.cache.open(batch), ids[:, -width:].tolist()
            if context > 1:
                runner.prefill(self._slots, ids[:, :-width].tolist())
            runner.cache.reserve(dict.fromkeys(self._slots, _SPARE_TOKENS))
            self._rows = runner.rows_for(batch) if width == 1 else runner.verify_rows(batch, width)
            self._model, self._tactics = runner.model_for(self._rows), runner.tactics_for(self._rows)
        self._graph_runner = GraphRunner(runner.cache.device) if runner.on_gpu else None

    def compare(self) -> tuple[int, float, Check | None]:
        """How many stages passed, the largest error among them, and the first that did not.

        Call it before `dump`.
        """
        runner, errors = self._runner, list[float]()
        with runner.session():
            for check in compare(
                self._model,
                runner.cache,
                self._slots,
                self._drafts,
                self._rows,
                self._tactics,
                self._graph_runner,
            ):
                if check.fault:
                    return len(errors), max(errors, default=0), check
                errors.append(check.error)
        return len(errors), max(errors), None

    def dump(self, title: str) -> Dump:
        runner, dumps = self._runner, list[Dump]()
        with runner.session():
            with dumping.reading(
                title,
                dumps.append,
                stock_reason=runner.stock_reason(self._rows),
                context=self._context,
                live=len(self._slots),
            ):
                step = DecodeStep(
                    self._model,
                    runner.cache,
                    self._rows,
                    self._tactics,
                    self._graph_runner,
                    width=self._width,
                )
            if not dumps:
                raise UnsupportedError("the graph could not be read back")
            device = runner.cache.device
            dump = replace(
                dumps[0],
                environment=asdict(environment_of(device)),
                roof_gb_per_s=round(roof_gb_per_s(device)),
            )
            step.load_drafts(self._slots, self._drafts)
            return with_times(dump, step.run)
