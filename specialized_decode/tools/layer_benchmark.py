"""The microbenchmark: one layer's operations and the whole of it, planned against stock.

Stock is at its best here: the weights that share an input are merged into one cuBLAS call, as serving engines
merge them. The mixers and the experts have no stock: torch's own operations are far slower than any engine's
kernels, so a gain over them would say nothing. The whole stock layer is given ours.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..cache.manager import CacheManager
from ..kernels import glue
from ..matrices import values_of
from ..models.model import Layer, Model
from ..models.parts import Experts, FusedLinear, Tactics
from ..operands import DecodeMetadata, GdnState, PendingState, State, upload
from ..ops.experts import expert_bytes
from ..ops.mixers import mix
from ..ops.projection import project
from ..plan import Choice, Trial
from ..planner.candidates import candidates
from ..planner.confirmation import confirm
from ..planner.search import Subject, winner
from ..planner.timing import Stopwatch, Timing, cloned, least_bytes, rotated, rotation
from ..reference import experts as plain_experts
from ..reference import projection as reference
from ..tactics import Shape, Stock, Tactic

_MIN_LAYERS = 4


@dataclass(frozen=True)
class Result:
    operation: str
    tokens: int
    shape: Shape | None
    bytes: int  # that `planned` moves
    planned: Trial
    stock: Trial | None = None
    others: tuple[Trial, ...] = ()
    label: str | None = None  # in place of the tactic, for what is no projection

    def bytes_of(self, trial: Trial) -> int:
        return self.shape.bytes_read(trial.tactic) if self.shape else self.bytes


@dataclass(frozen=True)
class _MergedLinear(FusedLinear):
    """A stock projection whose weights are merged.

    `projection` has one 16-bit weight, whose outputs `parts` divides.
    """

    parts: tuple[int, ...] = ()
    gated: bool = False

    @classmethod
    def of(cls, site: FusedLinear) -> "_MergedLinear":
        was = site.projection
        weights = [values_of(weight).to(weight.dtype) for weight in was.weights]
        biases = [w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, was.biases, strict=True)]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        merged = replace(
            was,
            weights=(weight,),
            biases=(torch.cat(biases) if was.shape.bias else None,),
            gated=False,
            packed=None,
        )
        return cls(site.operation, site.modules, merged, was.shape.outputs, was.gated, order=site.order)

    def __call__(
        self,
        x: Tensor,
        tactics: Tactics,
        residual: Tensor | None = None,
        candidates: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        parts = project(x, self.projection, Stock(), residual=residual)[0].split(list(self.parts), dim=1)
        return (glue.silu_multiply(*parts),) if self.gated else self.in_order(parts)


def _error(output: Tensor, expected: Tensor) -> float:
    return float((output - expected).norm() / expected.norm())


def _measure(site: FusedLinear, tokens: int, stopwatch: Stopwatch, forced: Tactics) -> tuple[Choice, Trial]:
    """Times every candidate of a projection, and the merged stock GEMM."""
    shape, gpu = site.projection.shape, jit.gpu_of(site.projection.weights[0].device)
    tactics = list(dict.fromkeys([*candidates(shape, tokens, gpu), forced.get(shape, Stock())]))
    subject, merged = Subject(site.projection, tokens), _MergedLinear.of(replace(site, order=()))
    trials = subject.try_all(tactics, stopwatch)
    stock = trials[0]
    if len(merged.parts) > 1 or shape.quantized:
        copies = [replace(merged, projection=copy) for copy in rotated(merged.projection, gpu.l2_bytes)]
        error = subject.error(torch.cat(merged(subject.x, {}), dim=1))
        timing = stopwatch.time(lambda: [copy(subject.x, {}) and None for copy in copies], per=len(copies))
        stock = Trial(Stock(), *timing, error) if timing.us < (stock.us or 0) else stock
    return Choice(shape, tokens, forced.get(shape, winner(trials)), trials), stock


def _result(site: FusedLinear, choice: Choice, stock: Trial, tactic: Tactic) -> Result:
    (planned,) = (trial for trial in choice.trials if trial.tactic == tactic)
    others = tuple(trial for trial in choice.trials if trial is not planned)
    return Result(
        site.operation, choice.tokens, choice.shape, choice.shape.bytes_read(tactic), planned, stock, others
    )


def bench_site(site: FusedLinear, tokens: int, stopwatch: Stopwatch, forced: Tactics) -> Result:
    choice, stock = _measure(site, tokens, stopwatch, forced)
    return _result(site, choice, stock, choice.tactic)


class _Chain:
    """Copies of one layer and of its state, enough that nothing is still in L2 when its turn comes."""

    def __init__(self, model: Model, index: int, tokens: int, context: int, width: int) -> None:
        self.model, self.layer, device = model, model.layers[index], model.embedding.device
        self.l2_bytes, generator = jit.gpu_of(device).l2_bytes, torch.Generator(device).manual_seed(0)

        def sequences(copies: int, count: int, length: int) -> CacheManager:
            return CacheManager(
                replace(model.spec, mixers=(model.spec.mixers[index],) * copies),
                model.embedding,
                count,
                count * length,
            )

        count, length = tokens // width, context - 1 + width
        moved = self.layer.state_bytes(sequences(1, 1, 1).states()[0], count, context) or 0
        # GDN state counts twice in those bytes, as read and as written.
        pools = sequences(max(2, rotation(moved // 2, self.l2_bytes)[0]), count, length)
        slots = pools.open(count)
        pools.reserve(dict.fromkeys(slots, length))
        self._pools = pools.states()
        for state in self._pools:
            for pool in state[:2]:
                pool.normal_(std=0.3, generator=generator)  # type: ignore[union-attr]
        pending = pools.pending(tokens) if width > 1 else None
        self.states: Sequence[State] = pools.pending_states(pending) if pending else self._pools
        self.state_bytes = self.layer.state_bytes(self.states[0], count, context) or 0
        own_slots, positions = (
            [slot for slot in slots for _ in range(width)],
            [*range(context - 1, length)] * count,
        )
        self.rows = DecodeMetadata(upload(own_slots, device), upload(positions, device), width)
        self.hidden = torch.randn(
            tokens, model.spec.hidden, generator=generator, device=device, dtype=model.embedding.dtype
        )

    def state(self) -> State:
        """A copy of the first state."""
        copy = type(self._pools[0])(*(pool.clone() for pool in self._pools[0]))  # type: ignore[union-attr]
        return (
            PendingState(copy, first.pending)
            if isinstance(first := self.states[0], PendingState) and isinstance(copy, GdnState)
            else copy
        )

    def mixer_result(self, stopwatch: Stopwatch) -> Result:
        """Times the fused mixer, each launch on another copy of the state."""
        layer, inputs = self.layer, self.layer.mixer_in(self.hidden, {})
        expected = mix(tuple(x.float() for x in inputs), layer.mixer, self.state(), self.rows, plain=True)
        error = _error(layer.mix(inputs, self.states[0], self.rows), expected)
        states = [*self.states] * ceil_div(8, len(self.states))
        timing = stopwatch.time(
            lambda: [layer.mix(inputs, state, self.rows) is None for state in states], per=len(states)
        )
        trial = Trial(Stock(), *timing, error)
        return Result(layer.mixer_operation, len(self.hidden), None, self.state_bytes, trial, label="fused")

    def expected(self) -> Tensor:
        """The layer's output in FP32."""

        def site(each: FusedLinear, x: Tensor, residual: Tensor | None = None) -> Tensor:
            reference.project(
                x, each.projection, out := x.new_empty(len(x), each.projection.shape.width), residual
            )
            return out

        layer, hidden = self.layer, self.hidden.float()
        mixer_in, mixer_out, *dense = layer.linears()
        inputs = mixer_in.in_order(
            site(mixer_in, hidden).split(list(mixer_in.projection.shape.outputs), dim=1)
        )
        hidden = site(mixer_out, mix(inputs, layer.mixer, self.state(), self.rows, plain=True), hidden)
        if isinstance(layer.feed_forward, Experts):
            return plain_experts.experts(hidden, layer.feed_forward.weights)
        return site(dense[1], site(dense[0], hidden), hidden)

    def experts_result(self, part: Experts, stopwatch: Stopwatch) -> Result:
        """Times the experts. Each launch has other tokens, and so reads other experts."""
        inputs = [self.hidden.roll(shift, 1) for shift in range(8)]
        error = _error(
            part(self.hidden, self.rows, {}), plain_experts.experts(self.hidden.float(), part.weights)
        )
        timing = stopwatch.time(lambda: [part(x, self.rows, {}) is None for x in inputs], per=len(inputs))
        size = expert_bytes(part.weights, len(self.hidden))
        return Result("experts", len(self.hidden), None, size, Trial(Stock(), *timing, error), label="fused")

    def copies(self, layer: Layer) -> Model:
        distinct, _ = rotation(sum(least_bytes(site.projection) for site in layer.linears()), self.l2_bytes)
        layer = layer.with_linears(
            lambda site: replace(site, following=None)
        )  # the copies follow one another in another way
        layers = [
            layer,
            *(
                layer.with_linears(lambda site: replace(site, projection=cloned(site.projection)))
                for _ in range(distinct - 1)
            ),
        ]
        return replace(self.model, layers=tuple(layers) * ceil_div(_MIN_LAYERS, distinct))

    def run(self, model: Model, tactics: Tactics, states: Sequence[State]) -> Tensor:
        return model.run_layers(
            self.hidden.clone(),
            [states[i % len(states)] for i in range(len(model.layers))],
            self.rows,
            tactics,
        )

    def time(self, model: Model, tactics: Tactics, stopwatch: Stopwatch) -> Timing:
        return stopwatch.time(lambda: self.run(model, tactics, self.states), per=len(model.layers))

    def trial(self, model: Model, tactics: Tactics, stopwatch: Stopwatch) -> Trial:
        error = _error(
            self.run(replace(model, layers=model.layers[:1]), tactics, [self.state()]), self.expected()
        )
        return Trial(Stock(), *self.time(model, tactics, stopwatch), error)


def bench_layer(
    model: Model, index: int, tokens: int, context: int, stopwatch: Stopwatch, forced: Tactics, width: int = 1
) -> Iterator[Result]:
    """Times each operation of a layer, and then the whole of it.

    Without `forced` tactics, the winners are confirmed on this layer as the planner confirms them on a step.
    """
    layer = model.layers[index]
    measured = {site.projection.shape: _measure(site, tokens, stopwatch, forced) for site in layer.linears()}
    chain, choices = _Chain(model, index, tokens, context, width), [choice for choice, _ in measured.values()]
    mixer, ours = chain.mixer_result(stopwatch), chain.copies(layer)
    if not forced:
        by_shape = {choice.shape: choice for choice in choices}
        choices, _ = confirm(
            by_shape, tokens, lambda tactics: chain.time(ours, tactics, stopwatch), lambda: None
        )
    tactics = {choice.shape: choice.tactic for choice in choices}
    results = [
        _result(site, *measured[site.projection.shape], tactics[site.projection.shape])
        for site in layer.linears()
    ]
    results.insert(1, mixer)
    if isinstance(layer.feed_forward, Experts):
        results.append(chain.experts_result(layer.feed_forward, stopwatch))
    yield from results
    planned, stock = (
        chain.trial(ours, tactics, stopwatch),
        chain.trial(chain.copies(layer.with_linears(_MergedLinear.of)), {}, stopwatch),
    )
    yield Result(
        "whole layer", tokens, None, sum(result.bytes for result in results), planned, stock, label=""
    )
