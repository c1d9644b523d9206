"""Puts plans together: for our own step, for routed modules, or both."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from torch import Tensor, nn

from .. import jit, limits
from ..engine import routing
from ..engine.packs import HOST_READS, packed_model
from ..engine.tactic_table import ScratchRuns
from ..errors import InputError, PlanError, UnsupportedError, unsupported_reason, warn
from ..models.binding import bind
from ..models.families import unwrapped
from ..models.model import Model
from ..operands import Projection
from ..plan import Choice, Confirmation, Plan, RoundTime
from ..tactics import MAX_SKINNY_TOKENS, MAX_TOKENS, Shape
from .confirmation import confirm, host_step, own_step
from .search import compile_candidates, recall, search
from .shipped import shipped_plan
from .store import Store, environment_of
from .timing import MAX_REPLAYS, Stopwatch

DEFAULT_TOKENS = (1, 2, 4, 8, 16, 32, 64)


def checked_counts(counts: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        given = [*map(operator.index, itertools.islice(counts, limits.SEQUENCES.most + 1))]
    except TypeError:
        raise InputError(f"{name} must be a sequence of integers, not {counts!r}") from None
    limits.SEQUENCES.check(len(given), name)
    if bad := [count for count in given if not 1 <= count <= MAX_TOKENS]:
        raise InputError(f"{name} must be from 1 to {MAX_TOKENS}, not {bad[0]}")
    return tuple(sorted(set(given)))


def distinct(projections: Iterable[Projection]) -> dict[Shape, Projection]:
    return {projection.shape: projection for projection in projections}


def random_weight(shape: Shape, device: torch.device) -> Tensor:
    weight = torch.empty(shape.width, shape.inputs, device=device, dtype=torch.bfloat16)
    return weight.normal_(std=shape.inputs**-0.5, generator=torch.Generator(device).manual_seed(0))


def projections_of(model: Model) -> dict[Shape, Projection]:
    """What our step plans: its own sites, and the linear modules that it reaches by calling the host's."""
    routed = map(routing.projection_of, routing.routable(model.calls).values())
    return distinct([*(site.projection for site in model.linears()), *routed])


class Planner:
    """Measures on one GPU, with scratch tensors and a random generator of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.store = Store(environment_of(device), jit.gpu_of(device))
        self._stopwatch: Stopwatch | None = None
        self.advance: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def working(self, total: int, label: str = "Planning") -> Iterator[Stopwatch]:
        """Shows a progress bar of `total` units on a terminal. The outermost call counts."""
        if self._stopwatch is not None:
            yield self._stopwatch
            return
        if torch.cuda.is_current_stream_capturing():
            raise PlanError("planning cannot run inside a capture; route or plan before it")
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
        bar = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
        )
        with bar, torch.cuda.device(self.device), torch.no_grad(), torch.autocast("cuda", enabled=False):
            task = bar.add_task(label, total=total)
            self._stopwatch, self.advance = Stopwatch(self.device), lambda: bar.advance(task)
            try:
                yield self._stopwatch
                if self._stopwatch.disturbed:
                    warn("timings were too noisy to trust or keep; is something else using the GPU?")
            finally:
                self._stopwatch = None

    def choose(
        self, projections: Iterable[Projection], tokens: int, *, apart: bool = False
    ) -> dict[Shape, Choice]:
        """Each projection alone."""
        subjects = distinct(each.without_terms() for each in projections)
        choices = recall(subjects, tokens, self.store, apart=apart)
        if missing := [projection for shape, projection in subjects.items() if shape not in choices]:
            with self.working(len(missing)) as stopwatch:
                choices |= search(missing, tokens, self.store, stopwatch, self.advance, apart=apart)
        return {shape: choices[shape] for shape in subjects}

    def for_own_step(self, model: Model, tokens: int, *, take_shipped: bool = False) -> Plan:
        subjects = projections_of(model := model.without_low_rank())
        if model.calls:  # the host's code is not run on scratch tokens, so nothing is confirmed
            return Plan(self.store.environment, self.choose(subjects.values(), tokens).values())
        key = (model.spec, list(subjects), tokens)
        if (stored := self.store.get(key, subjects, tokens)) is not None:
            return stored
        if take_shipped and (shipped := shipped_plan(subjects, tokens, self.store)) is not None:
            return shipped
        with self.working(2 * len(subjects)) as stopwatch:
            choices = self.choose(subjects.values(), tokens)
            try:
                whole, part = own_step(model, tokens, stopwatch)
                confirmed, step = confirm(choices, tokens, whole, self.advance, part)
            except torch.OutOfMemoryError:
                warn(f"the plan for {tokens} tokens is unconfirmed: there is no memory for a scratch step")
                return Plan(self.store.environment, choices.values())
        plan = Plan(self.store.environment, confirmed, [step])
        if not stopwatch.disturbed:
            self.store.put(key, plan)
        return plan

    def for_rounds(self, subject: str, sequences: int, depths: Sequence[int], runs: ScratchRuns) -> Plan:
        """Times whole rounds."""
        if (stored := self.store.get(key := (subject, sequences, [*depths]), (), sequences)) is not None:
            return stored
        with self.working(1) as stopwatch:
            timed = runs(stopwatch.graph_runner, MAX_REPLAYS)
            times = {depth: stopwatch.time_replays(run).us for depth, run in timed}
        rounds = [RoundTime(subject, sequences, depth, times[depth], times[0]) for depth in depths]
        plan = Plan(self.store.environment, (), (), rounds)
        if not stopwatch.disturbed:
            self.store.put(key, plan)
        return plan

    def for_routing(
        self, modules: list[nn.Module], tokens: int, step: Callable[[int], object] | None
    ) -> Plan:
        choices = self.choose(map(routing.projection_of, modules), tokens)
        if step is None:
            return Plan(self.store.environment, choices.values())
        with self.working(len(choices)) as stopwatch, torch.random.fork_rng([self.device]):
            confirmed, timing = confirm(
                choices, tokens, host_step(modules, step, tokens, stopwatch), self.advance
            )
        return Plan(self.store.environment, confirmed, [timing])

    def for_host_step(
        self, modules: list[nn.Module], tokens: int, step: Callable[[int], object], key: object
    ) -> Plan:
        """As `for_routing`, but remembered by `key`."""
        subjects = distinct(map(routing.projection_of, modules))
        if (plan := self.store.get(key := (key, list(subjects), tokens), subjects, tokens)) is None:
            with self.working(2 * len(subjects)) as stopwatch:
                plan = self.for_routing(modules, tokens, step)
            if not stopwatch.disturbed:
                self.store.put(key, plan)
        return plan

    def for_engine(self, shapes: Sequence[Shape], counts: Sequence[int]) -> Plan:
        """Plain projections between kernels that are not ours, which keep each from the next.

        The weights are drawn: an engine's own may be placeholders still, which would let a wrong tactic pass
        its check.
        """
        known = [recall(shapes, tokens, self.store, apart=True) for tokens in counts]
        choices = [choice for each in known for choice in each.values()]
        if len(choices) < len(shapes) * len(counts):
            own = [Projection((random_weight(s, self.device),), (None,)) for s in shapes]
            with self.working(len(shapes) * len(counts) - len(choices)):
                compile_candidates(own, counts, self.store.gpu)
                choices = [
                    choice for tokens in counts for choice in self.choose(own, tokens, apart=True).values()
                ]
        return Plan(self.store.environment, choices)


def plan_model(
    model: nn.Module, tokens: Iterable[int], step: Callable[[int], object] | None, *, pack_weights: bool
) -> Plan:
    """`make_plan`, without a drafter."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch module, not {type(model).__name__}")
    if not (counts := checked_counts(tokens, "tokens")):
        raise InputError("tokens is empty")
    if step is not None and not callable(step):
        raise InputError(f"step must be callable, not {type(step).__name__}")
    known, model = None, unwrapped(model)
    with contextlib.suppress(UnsupportedError):
        known = bind(model)
    names = (
        dict(model.named_modules())
        if known is None or known.calls
        else [n for site in known.linears() for n in site.modules]
    )
    reasons = {name: unsupported_reason(routing.check_routable, model.get_submodule(name)) for name in names}
    modules = [model.get_submodule(name) for name, reason in reasons.items() if reason is None]
    own = [site.projection for site in known.linears()] if known and known.embedding.is_cuda else []
    if not modules and not own:
        linear = [
            (name, reason)
            for name, reason in reasons.items()
            if isinstance(model.get_submodule(name), nn.Linear)
        ]
        raise PlanError(
            "there is nothing to plan: "
            + (
                f"{linear[0][0] or 'the module'} stays stock: {linear[0][1]}"
                if linear
                else "the model has no linear layer"
            )
        )

    planner = Planner([*map(routing.projection_of, modules), *own][0].weights[0].device)
    modules = [
        module for module in modules if routing.projection_of(module).weights[0].device == planner.device
    ]
    own_steps = {count: [known] if known else [] for count in counts}
    if pack_weights and known is None:
        warn(HOST_READS)
    elif pack_weights and known and (packed := packed_model(known)) is not known:
        own_steps |= {count: [known, packed] for count in counts if count <= MAX_SKINNY_TOKENS}
    units = len(counts) * len(distinct(map(routing.projection_of, modules))) * (2 if step else 1)
    units += sum(2 * len(projections_of(each)) for models in own_steps.values() for each in models)
    choices, steps = list[Choice](), list[Confirmation]()
    with planner.working(units):
        compile_candidates([*own, *map(routing.projection_of, modules)], counts, planner.store.gpu)
        for count, models in own_steps.items():
            for part in [
                *(planner.for_own_step(each, count) for each in models),
                planner.for_routing(modules, count, step),
            ]:
                choices += part._choices.values()
                steps += part._steps.values()  # the host's figures come last, and so are the ones kept
    return Plan(planner.store.environment, choices, steps)
