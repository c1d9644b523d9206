"""What `bench` measures, from a config or a bare shape, with random weights."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from .. import jit
from ..cost.families import layer_kinds
from ..cost.fields import Fields
from ..errors import InputError, UnsupportedError, unsupported_reason
from ..models.binding import bind_wholly
from ..models.model import Model
from ..models.parts import FusedLinear, Tactics
from ..operands import Projection
from ..ops.eligibility import check_step_device
from ..plan import Plan, Trial
from ..planner.making import Planner, random_weight
from ..planner.roof import roof_gb_per_s
from ..planner.search import compile_candidates
from ..planner.step_planning import is_current
from ..planner.store import check_covers
from ..tactics import MAX_SKINNY_TOKENS, Shape
from . import loading, preset_layers
from .layer_benchmark import Result, bench_layer, bench_site

HEAD = "lm_head"
_FEW_TOKENS = 64  # the vocabulary of a model whose head is not timed
_ALIASES = {"gdn": "linear_attention", "attention": "full_attention", "head": HEAD}


def find_layer(
    name: str, layer: str | None, *, weight_format: str | None = None, trust_remote_code: bool = False
) -> tuple[str, Callable[[torch.device], Model]]:
    """The layer's kind, and what builds a model of that one layer."""
    if loading.is_preset(name) and weight_format is None:
        preset = loading.read_config(name)
        kinds = layer_kinds(Fields(preset))
        if (kind := _kind(kinds, layer)) == HEAD:
            return kind, partial(preset_layers.one_layer, preset, kinds[0], preset["vocab_size"])
        return kind, partial(preset_layers.one_layer, preset, kind, _FEW_TOKENS)
    text = loading.load_known_config(name, trust_remote_code=trust_remote_code).get_text_config(decoder=True)
    kind = _kind(
        list(getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers), layer
    )
    return kind, partial(
        _one_layer, text, kind, weight_format=weight_format, trust_remote_code=trust_remote_code
    )


def _kind(kinds: list[str], layer: str | None) -> str:
    """The kind of layer that --layer names. `layer` is an index or a kind. None is the first layer."""
    layer = "0" if layer is None else layer
    if layer in map(str, range(len(kinds))):
        return kinds[int(layer)]
    if (kind := _ALIASES.get(layer.lower(), layer.lower())) in (*kinds, HEAD):
        return kind
    raise InputError(
        f"--layer must be from 0 to {len(kinds) - 1}, or one of "
        f"{', '.join([*sorted(set(kinds)), HEAD])}; not {layer!r:.40}"
    )


def _one_layer(
    config: Any,
    kind: str,
    device: torch.device,
    *,
    weight_format: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    text = copy.deepcopy(config)
    text.num_hidden_layers, text.tie_word_embeddings = 1, True
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:1] if kind == HEAD else [kind]
    if kind != HEAD:
        text.vocab_size, text.pad_token_id, text.bos_token_id, text.eos_token_id = (
            _FEW_TOKENS,
            None,
            None,
            None,
        )
    return bind_wholly(
        loading.random_model(text, device, weight_format=weight_format, trust_remote_code=trust_remote_code)
    )


def bare_site(outputs: int, inputs: int, device: torch.device) -> FusedLinear:
    if reason := unsupported_reason(check_step_device, device) or unsupported_reason(
        Shape((outputs,), inputs).check
    ):
        raise UnsupportedError(f"a {outputs} x {inputs} projection stays stock: {reason}")
    return FusedLinear(
        "projection", (), Projection((random_weight(Shape((outputs,), inputs), device),), (None,))
    )


def _tactics_in(plan: Plan, shapes: Sequence[Shape], tokens: int, gpu: jit.Gpu) -> Tactics:
    """A plan's tactics for these shapes.

    A plan has no packed shapes at the counts that no packed tactic takes.
    """
    planned = {
        shape: shape if tokens <= MAX_SKINNY_TOKENS else replace(shape, packed_rows=None) for shape in shapes
    }
    check_covers(plan, planned.values(), tokens, gpu)
    return {shape: plan._choices[key, tokens].tactic for shape, key in planned.items()}


def run(
    subject: Model | FusedLinear,
    counts: Sequence[int],
    context: int,
    plan: Plan | None,
    *,
    all_tactics: bool,
    width: int = 1,
) -> dict[str, Any]:
    """Times a layer or one projection at each token count.

    A model stands for its first layer. Each sequence has `width` of the tokens.
    """
    linears = [subject] if isinstance(subject, FusedLinear) else subject.layers[0].linears()
    device, shapes = linears[0].projection.weights[0].device, [site.projection.shape for site in linears]
    planner, gpu, results = Planner(device), jit.gpu_of(device), list[Result]()
    plan = plan if plan is not None and is_current(plan, device) else None
    forced = {tokens: _tactics_in(plan, shapes, tokens, gpu) if plan else {} for tokens in counts}
    with planner.working(len(counts) + 1, "Timing") as stopwatch:
        compile_candidates((site.projection for site in linears), counts, gpu)
        roof = roof_gb_per_s(device)
        planner.advance()
        for tokens in counts:
            if isinstance(subject, FusedLinear):
                results.append(bench_site(subject, tokens, stopwatch, forced[tokens]))
            else:
                results += bench_layer(subject, 0, tokens, context, stopwatch, forced[tokens], width)
            planner.advance()
    rows = [row for result in results for row in rows_of(result, roof, all_tactics)]
    return {
        "environment": asdict(planner.store.environment),
        "roof_gb_per_s": round(roof),
        "context": context,
        "rows": rows,
    }


def rows_of(result: Result, roof: float, all_tactics: bool) -> Iterator[dict[str, Any]]:
    stock = result.stock

    def row(trial: Trial) -> dict[str, Any]:
        size = result.bytes_of(trial)
        return {
            "tokens": result.tokens,
            "operation": result.operation,
            "shape": str(result.shape or ""),
            "bytes": size,
            "tactic": str(trial.tactic) if result.label is None else result.label,
            "planned": trial is result.planned,
            "us": trial.us,
            "spread_us": trial.spread_us,
            "gb_per_s": trial.us and round(size / trial.us / 1e3),
            "share_of_roof": trial.us and round(size / trial.us / 1e3 / roof, 3),
            "error": trial.error and round(trial.error, 6),
            "stock_us": stock and stock.us,
            "stock_spread_us": stock and stock.spread_us,
            "stock_error": stock and stock.error and round(stock.error, 6),
            "speedup": round(stock.us / trial.us, 3) if stock and stock.us and trial.us else None,
            "rejected": trial.rejected,
        }

    yield row(result.planned)
    yield from map(
        row, sorted(result.others, key=lambda trial: trial.us or float("inf")) if all_tactics else ()
    )
