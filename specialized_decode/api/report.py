"""`report`: what ran, or why it stayed stock."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from ..engine import routing
from ..engine.model_runner import ModelRunner
from ..engine.reasons import ON_CPU
from ..errors import InputError
from ..integrations.transformers.fallback.runner import FallbackRunner
from ..integrations.transformers.generate import Call, generate_of
from ..models.families import unwrapped
from ..models.parts import Experts, Tactics
from ..models.reading import WHOLE
from ..tactics import Shape, Stock
from .decoder import Decoder
from .route import unrouted


@dataclass(frozen=True)
class ModuleReport:
    name: str
    tactics: dict[int, str]  # by token count
    launches: dict[int, int]  # steps run, or for a routed module launches captured, by token count
    reason: str | None = None


@dataclass(frozen=True)
class Report:
    """Print it, or take `to_dict()`."""

    _summary: str
    _modules: tuple[ModuleReport, ...]
    _calls: tuple[Call, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self._summary,
            "modules": [*map(asdict, self._modules)],
            "calls": [*map(asdict, self._calls)],
        }

    def __str__(self) -> str:
        alike = defaultdict[tuple[str, ...], list[str]](list)
        for module in self._modules:
            facts = [f"stays stock: {module.reason}"] if module.reason else []
            facts += [f"at {tokens}: {tactic}" for tokens, tactic in sorted(module.tactics.items())]
            if facts:
                alike[re.sub(r"\.\d+\.", ".*.", module.name), *facts].append(module.name)
        lines = [self._summary]
        for (pattern, *described), names in alike.items():
            lines.append(
                f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'} {'; '.join(described)}"
            )
        for call in self._calls:
            sizes = f", batch {call.batch}, {call.new_tokens} new tokens" if call.batch else ""
            sizes += (
                f", {call.accepted} of {call.drafted} drafted tokens accepted"
                + (f", {1 + (call.accepted or 0) / call.rounds:.2f} tokens a round" if call.rounds else "")
                if call.drafted is not None
                else ""
            )
            lines.append(
                f"generate: {call.path}{sizes}"
                + (f" ({call.reason})" if call.path != "references" and call.reason else "")
            )
        return "\n".join(lines)

    __repr__ = __str__


def report(model: nn.Module | Decoder) -> Report:
    """For a model or a `Decoder`: each module's tactic at the token counts used so far, and the latest
    `generate` calls.
    """
    if isinstance(model, Decoder):
        return Report(_summary(model._runner), tuple(_own_modules(model._runner)), ())
    if not isinstance(model := unwrapped(model), nn.Module):
        raise InputError(f"model must be a torch module or a Decoder, not {type(model).__name__}")
    modules, title = list(_routed_modules(model)), type(model).__name__
    if (generate := generate_of(model)) is None:
        routed = sum(routing.route_of(module) is not None for module in model.modules())
        return Report(
            f"{title}: not accelerated; {routed} routed module{'s' * (routed != 1)}", tuple(modules), ()
        )
    if generate.runners.own is not None:
        return Report(
            _summary(generate.runners.own),
            (*_own_modules(generate.runners.own), *modules),
            tuple(generate.calls),
        )
    modules += [
        ModuleReport(name, {}, {}, reason)
        for name, reason in generate.runners.unsupported.items()
        if name != WHOLE
    ]
    if (other := generate.runners.fallback) is not None:
        how = f"decode steps are CUDA graphs of its own forward on {other.device}" if other.on_gpu else ON_CPU
        why = (
            f" (ours cannot run it: {generate.runners.unsupported[WHOLE]})"
            if WHOLE in generate.runners.unsupported
            else ""
        )
        return Report(f"{title}: {how}{why}", (*_host_modules(other), *modules), tuple(generate.calls))
    why = generate.runners.unsupported.get(
        WHOLE,
        "the modules below cannot be read"
        if generate.runners.unsupported
        else "it is a copy that has not run yet",
    )
    return Report(f"{title}: generate is stock: {why}", tuple(modules), tuple(generate.calls))


def _summary(runner: ModelRunner) -> str:
    how = f"decode steps are CUDA graphs on {runner.cache.device}, planned for {runner.tactics.counts} tokens"
    if runner.model.calls.sees_batch and runner.tactics.counts:
        how = (
            f"decode steps are CUDA graphs on {runner.cache.device}, planned for up to "
            f"{runner.tactics.counts[-1]} tokens"
        )
    if reason := runner.uncaptured_reason():
        how = f"decode steps run uncaptured on {runner.cache.device}: {reason}"
    how = how if runner.on_gpu else ON_CPU
    if copies := runner.model.copies:
        how += f"; a bfloat16 copy of the float32 weights takes {copies.nbytes / 1e6:,.0f} MB"
    if runner.packs and runner.packs.nbytes:
        how += f"; packed weights take {runner.packs.nbytes / 1e6:,.0f} MB"
    if runner.packs and (shortfall := runner.packs.shortfall()):
        how += f"; {shortfall}"
    if runner.drafter:
        how += f"; the {runner.drafter.name} drafts"
    elif runner.no_drafter:
        how += f"; nothing is drafted: {runner.no_drafter}"
    return f"{runner.model.spec.family}: {how}"


def _at_each_count(shape: Shape, used: Mapping[int, Tactics]) -> dict[int, str]:
    return {rows: str(chosen.get(shape, Stock())) for rows, chosen in used.items()}


def _own_modules(runner: ModelRunner) -> Iterator[ModuleReport]:
    model, used, runs = runner.model, runner.tactics.used if runner.on_gpu else {}, dict(runner.runs)
    shapes = {
        rows: [site.projection.shape for site in runner.tactics.model_for(rows).linears()] for rows in used
    }
    for index, site in enumerate(model.linears()):
        tactics = {rows: str(chosen.get(shapes[rows][index], Stock())) for rows, chosen in used.items()}
        yield from (ModuleReport(name, tactics, runs) for name in site.modules)
    for part in (layer.feed_forward for layer in model.layers):
        if isinstance(part, Experts):
            yield ModuleReport(part.module, dict.fromkeys(used, "Experts"), runs)
    for name, module in routing.routable(model.calls).items():
        yield ModuleReport(name, _at_each_count(routing.projection_of(module).shape, used), runs)
    yield from (ModuleReport(name, {}, runs, reason) for name, reason in model.calls.reasons.items())


def _host_modules(runner: FallbackRunner) -> Iterator[ModuleReport]:
    for name, module in runner.routed.items():
        yield ModuleReport(
            name, _at_each_count(routing.projection_of(module).shape, runner.tactics), dict(runner.runs)
        )
    yield from (ModuleReport(name, {}, dict(runner.runs), reason) for name, reason in runner.reasons.items())


def _routed_modules(model: nn.Module) -> Iterator[ModuleReport]:
    for name, module in model.named_modules():
        label = name or type(module).__name__
        if (route := routing.route_of(module)) is not None:
            yield ModuleReport(
                label,
                {n: str(tactic) for n, tactic in route.tactics.items()},
                dict(route.launches),
                route.reason,
            )
        elif module in unrouted:
            yield ModuleReport(label, {}, {}, unrouted[module])
