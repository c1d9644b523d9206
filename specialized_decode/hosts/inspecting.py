"""What `dump` does with a model: one planned step, read back, timed and compared."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ..dump.records import Dump
from ..errors import UnsupportedError
from ..models.binding import bind_wholly
from ..plan import Plan
from ..planner.roof import roof_gb_per_s
from ..planner.store import environment_of
from ..runtime import dumping
from ..runtime.comparing import Check, compare
from ..runtime.engine import Engine
from ..runtime.graphs import Recorder
from ..runtime.steps import DecodeStep
from ..runtime.tracing import with_times
from .planning import StepPlanning

_SPARE_TOKENS = 16  # for the timed replays


class Inspection:
    """`batch` sequences of random tokens, whose next step attends over `context` of them."""

    def __init__(self, host: Any, plan: Plan | None, batch: int, context: int) -> None:
        bind_wholly(host)
        self._engine = engine = Engine(host, StepPlanning(plan), batch, batch * (context + _SPARE_TOKENS))
        self._context = context
        ids = torch.randint(engine.model.spec.vocabulary, (batch, context), generator=torch.Generator().manual_seed(0))
        with engine.session():
            self._slots, self._tokens = engine.sequences.open(batch), ids[:, -1].tolist()
            if context > 1:
                engine.prefill(self._slots, ids[:, :-1].tolist())
            engine.sequences.reserve(dict.fromkeys(self._slots, _SPARE_TOKENS))
            self._rows, self._tactics = engine.rows_for(batch), engine.tactics_for(batch)
        self._recorder = Recorder(engine.sequences.device) if engine.on_gpu else None

    def compare(self) -> tuple[int, float, Check | None]:
        """How many stages passed, the largest error among them, and the first that did not. Call it before `dump`."""
        engine, errors = self._engine, list[float]()
        with engine.session():
            for check in compare(
                engine.model, engine.sequences, self._slots, self._tokens, self._rows, self._tactics, self._recorder
            ):
                if check.fault:
                    return len(errors), max(errors, default=0), check
                errors.append(check.error)
        return len(errors), max(errors), None

    def dump(self, title: str) -> Dump:
        engine, dumps = self._engine, list[Dump]()
        with engine.session():
            with dumping.reading(
                title, dumps.append, why_stock=engine.why_stock(self._rows), context=self._context, live=len(self._slots)
            ):
                step = DecodeStep(engine.model, engine.sequences, self._rows, self._tactics, self._recorder)
            if not dumps:
                raise UnsupportedError("the graph could not be read back")
            device = engine.sequences.device
            dump = replace(dumps[0], environment=asdict(environment_of(device)), roof_gb_per_s=round(roof_gb_per_s(device)))
            step.load(self._slots, self._tokens)
            return with_times(dump, step.run)
