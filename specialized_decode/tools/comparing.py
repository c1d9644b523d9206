"""Replays a step and checks each stage against its reference, on the inputs that the stage really had.

The graph is the usual one, with no node added. Its stages' outputs are merely held, so that their memory is
not reused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..engine.decode import DecodeStep
from ..engine.graphs import GraphRunner
from ..models.model import Layer, Model
from ..models.parts import Experts, FusedLinear, Tactics
from ..operands import Accepted, DecodeMetadata, PrefillMetadata, State, upload
from ..ops.mixers import mix
from ..reference import experts as plain_experts
from ..reference import projection as reference
from ..tactics import MAX_TOKENS, Stock

_L2_BOUND = 2**-6  # of a row's norm; one rounding to BF16 is about 2 ** -9
_ELEMENT_BOUND = 2**-4  # of a row's largest element
_NEAR_TIE = 2**-6  # between a router's logits; within it, either expert is right

_Seen = dict[
    str, tuple[tuple[Tensor, ...], tuple[Tensor, ...]]
]  # inputs and outputs, by a stage's first module


@dataclass(frozen=True)
class Check:
    """One stage, compared with its reference. `error` is the worst row's, in relative L2 norm.

    `tensors` holds the inputs, `output` and `expected`.
    """

    stage: str
    error: float
    fault: str | None
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class _WatchedLinear(FusedLinear):
    seen: _Seen = field(default_factory=dict)

    def __call__(
        self,
        x: Tensor,
        tactics: Tactics,
        residual: Tensor | None = None,
        candidates: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        overwrites = residual is not None and tactics.get(self.projection.shape, Stock()) == Stock()
        outputs = super().__call__(
            x, tactics, residual.clone() if residual is not None and overwrites else residual, candidates, out
        )
        self.seen[self.modules[0]] = ((x,) if residual is None else (x, residual), outputs)
        return outputs


@dataclass(frozen=True)
class _WatchedLayer(Layer):
    seen: _Seen = field(default_factory=dict)

    def mix(
        self, inputs: tuple[Tensor, ...], state: State, batch: DecodeMetadata | PrefillMetadata
    ) -> Tensor:
        self.seen[self.mixer_module] = (inputs, (output := super().mix(inputs, state, batch),))
        return output


@dataclass(frozen=True)
class _WatchedExperts(Experts):
    seen: _Seen = field(default_factory=dict)

    def __call__(self, hidden: Tensor, batch: DecodeMetadata | PrefillMetadata, tactics: Tactics) -> Tensor:
        output = super().__call__(hidden.clone() if len(hidden) > MAX_TOKENS else hidden, batch, tactics)
        self.seen[self.module] = ((hidden,), (output,))
        return output


def _watched(model: Model, seen: _Seen) -> Model:
    def watch(layer: Layer) -> Layer:
        layer = layer.with_linears(lambda site: _WatchedLinear(**vars(site), seen=seen))
        if isinstance(layer.feed_forward, Experts):
            layer = replace(layer, feed_forward=_WatchedExperts(**vars(layer.feed_forward), seen=seen))
        return _WatchedLayer(**vars(layer), seen=seen)

    return replace(
        model, layers=tuple(map(watch, model.layers)), head=_WatchedLinear(**vars(model.head), seen=seen)
    )


def _check(stage: str, output: Tensor, expected: Tensor, inputs: Sequence[Tensor] = ()) -> Check:
    difference, rows = (output.double() - expected).flatten(1), expected.double().flatten(1)
    error = float((difference.norm(dim=1) / rows.norm(dim=1).clamp_min(1e-30)).max())
    fault = None
    if not output.isfinite().all():
        fault = f"{int((~output.isfinite()).sum())} of its {output.numel()} values are not finite"
    elif not error <= _L2_BOUND:
        fault = f"it is {error:.2g} from the reference, in relative L2 norm"
    elif (wrong := difference.abs() > _ELEMENT_BOUND * rows.abs().amax(1, keepdim=True)).any():
        fault = f"{int(wrong.sum())} of its values are far from the reference"
    return Check(
        stage,
        error,
        fault,
        {"output": output, "expected": expected} | {f"input_{i}": x for i, x in enumerate(inputs)},
    )


def compare(
    model: Model,
    sequences: CacheManager,
    slots: Sequence[int],
    drafts: Sequence[Sequence[int]],
    rows: int,
    tactics: Tactics,
    graph_runner: GraphRunner | None,
) -> Iterator[Check]:
    """Runs one step for slots that have room for it, and yields the checks in the order of the stages.

    With several tokens in each of `drafts` it is a verify step, and all are accepted. The references take
    them one at a time.
    """
    seen: _Seen = {}
    width, tokens = len(drafts[0]), [token for draft in drafts for token in draft]
    step, live = (
        DecodeStep(_watched(model, seen), sequences, rows, tactics, graph_runner, width=width),
        slice(len(tokens)),
    )
    positions = [sequences.lengths[slot] + index for slot in slots for index in range(width)]
    batches = [
        DecodeMetadata(upload(slots, sequences.device), upload(positions[i::width], sequences.device))
        for i in range(width)
    ]
    states = sequences.states()
    copies = [type(state)(*(pool.clone() for pool in state)) for state in states]  # type: ignore[union-attr]
    step.load_drafts(slots, drafts)
    logits = step.run()[live]
    sequences.accept(step.pending, [Accepted(slot, row * width, width) for row, slot in enumerate(slots)])

    def recorded(name: str) -> tuple[list[Tensor], Tensor]:
        inputs, outputs = seen[name]
        return [x[live] for x in inputs], torch.cat(outputs, dim=1)[live]

    def projected(site: FusedLinear) -> Check:
        inputs, output = recorded(site.modules[0])
        reference.project(
            inputs[0], site.projection, expected := torch.empty_like(output, dtype=torch.float32), *inputs[1:]
        )
        if site.order:
            expected = torch.cat(
                site.in_order(expected.split(list(site.projection.shape.outputs), dim=1)), dim=1
            )
        return _check(", ".join(site.modules), output, expected, inputs)

    yield _check(
        "embedding", recorded(next(model.linears()).modules[0])[0][0], model.embedding.detach()[tokens]
    )
    for layer, state, copy in zip(model.layers, states, copies, strict=True):
        mixer_in, *others = layer.linears()
        yield projected(mixer_in)
        inputs, output = recorded(layer.mixer_module)
        mixed = [
            mix(tuple(x[i::width].float() for x in inputs), layer.mixer, copy, batches[i], plain=True)
            for i in range(width)
        ]
        yield _check(layer.mixer_module, output, torch.stack(mixed, dim=1).flatten(0, 1), inputs)
        for name, pool, expected in zip(state._fields[:2], state, copy, strict=False):
            yield _check(f"{layer.mixer_module}, its {name} state", pool, expected)  # type: ignore[arg-type]
        yield from map(projected, others)
        if isinstance(part := layer.feed_forward, Experts):
            inputs, output = recorded(part.module)
            clear = plain_experts.margins(inputs[0], part.weights) > _NEAR_TIE
            expected = plain_experts.experts(inputs[0].float(), part.weights)
            yield _check(part.module, output, torch.where(clear[:, None], expected, output), inputs)
    yield projected([*model.linears()][-1])
    best = logits.argmax(1).tolist()  # waits for the step
    chosen = [each.token for each in step.ring.read(positions, [None] * len(positions))]
    fault = None if chosen == best else f"it chose {chosen}, and the best are {best}"
    yield Check(
        "greedy choice",
        0,
        fault,
        {"input_0": logits, "output": torch.tensor(chosen), "expected": torch.tensor(best)},
    )
