"""Quantized projections against Humming's, with a cold L2: python -m bench.against_humming --output FILE.

Both sides multiply BF16 activations by the same weights, with nothing fused, in a graph that chains launches
over copies of them. Ours is the fastest of the planner's candidates, and Humming's the fastest of its own
choice and some alternatives. It needs `pip install humming-kernels`.
"""

import importlib
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specialized_decode import jit
from specialized_decode.checkpoints.layouts import Layout
from specialized_decode.checkpoints.reading import empty_matrix
from specialized_decode.checkpoints.schemes import read_schemes
from specialized_decode.cost.fields import Fields
from specialized_decode.errors import KernelError, first_line, unsupported_reason
from specialized_decode.matrices import QuantizedMatrix
from specialized_decode.operands import Projection
from specialized_decode.ops.projection import project
from specialized_decode.planner.candidates import candidates
from specialized_decode.planner.search import compile_candidates
from specialized_decode.planner.timing import Stopwatch, Timing, rotated, rotation
from specialized_decode.spec import AttentionSpec, GdnSpec, MlpSpec
from specialized_decode.tactics import Stock
from specialized_decode.tools.presets import PRESETS
from specialized_decode.tools.random_weights import FORMATS, fill_matrix, quantization_config

from . import harness

MODELS = ("qwen3.5-4b", "qwen3.5-27b")
TOLERANCE = 0.02  # of the output's norm; Humming's stream-K adds its partial sums in BF16

_MMA = {"mma_type": "mma", "use_tma": False, "use_warp_spec": False}
_TMA = {"use_tma": True, "use_warp_spec": True, "evict_weights_first": True}
# Beside Humming's own choice: the kind, a block's and a warp's N and K, stages, blocks an SM, and stream-K.
_SCHEDULES = (
    (_MMA, (128, 128), (64, 32), 8, 1, True),
    (_MMA, (128, 128), (64, 32), 5, 2, True),
    (_MMA, (64, 256), (64, 32), 4, 2, False),
    (_MMA | _TMA, (128, 128), (64, 32), 8, 1, True),
    (_TMA | {"mma_type": "wgmma"}, (128, 64), (32, 64), 8, 2, True),
    (_TMA | {"mma_type": "wgmma"}, (128, 256), (32, 64), 4, 1, True),
)

Launch = Callable[[Tensor, Tensor], object]  # takes the input and the output


class Contender(NamedTuple):
    config: str | dict[str, Any]
    chain: Sequence[Launch]  # one for each turn of the weights' copies


def humming(module: str = "") -> ModuleType:
    """A module of the peer, which the package does not depend on."""
    try:
        return importlib.import_module(f"humming.{module}" if module else "humming")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; run `pip install humming-kernels`")


def sizes_of(model: str) -> dict[tuple[int, int], str]:
    """The names of a preset's merged projections by [N, K], without the gates that stay in BF16."""
    size, found = Fields(PRESETS[model]).size, dict[tuple[int, int], str]()
    parts: dict[str, GdnSpec | AttentionSpec | MlpSpec] = {
        "GDN": GdnSpec.from_config(size, interleaved=False),
        "attention": AttentionSpec.from_config(size, gated=True),
        "MLP": MlpSpec(size("intermediate_size")),
    }
    for part, spec in parts.items():
        for each in spec.projections(size("hidden_size")):
            gates = each.outputs.get("in_proj_a", 0) + each.outputs.get("in_proj_b", 0)
            found.setdefault((each.rows - gates, each.inputs), f"{part} {each.operation}")
    return found


def layout_of(weight_format: str) -> Layout:
    return read_schemes(quantization_config(weight_format))[0].layout


class Peer:
    """A matrix as Humming loads and repacks it from compressed-tensors, with the tunings that are timed."""

    def __init__(self, weight_format: str, matrix: QuantizedMatrix) -> None:
        described = quantization_config(weight_format)
        config = {key: described[key] for key in ("quant_method", "format")}
        config |= described["config_groups"]["group_0"]["weights"]
        with matrix.device:
            self.layer = humming("layer").HummingLayer(*matrix.shape, config, torch_dtype=matrix.dtype)
        for role, tensor in zip(layout_of(weight_format).roles, matrix.tensors, strict=True):
            parameter = self.layer.get_parameter(role)
            parameter.copy_(tensor.view(parameter.shape))
        self.layer.transform()
        self.config, self.device = self.layer.humming_config, matrix.device

    def tunings(self, tokens: int, alternatives: bool) -> list[dict[str, Any]]:
        """The first is its own choice, which on Hopper has no PDL. All the others have PDL."""
        own = dict(humming("tune").get_heuristics_config(self.config, tokens, device=self.device))
        rows, changed = own["block_shape"][0], [own]
        if alternatives:
            changed += [own | {"use_stream_k": not own.get("use_stream_k", True)}, own | {"num_stages": 6}]
            changed += [
                kind
                | {"block_shape": (rows, *block), "warp_shape": (rows, *warp)}
                | {"num_stages": stages, "num_ctas_per_sm": blocks, "use_stream_k": stream_k}
                for kind, block, warp, stages, blocks, stream_k in _SCHEDULES
            ]
        return [own, *(each | {"use_pdl": True} for each in changed)]

    def builds(self, tuning: dict[str, Any], gpu: jit.Gpu) -> bool:
        """Compiles a tuning. Stream-K's blocks wait for one another, so all must fit on the GPU at once."""
        prepare = humming("kernel.humming").HummingKernel.prepare_kernels
        try:
            _, _, kernel, _ = prepare(self.config.to_str(), None, json.dumps(tuning), self.device).tolist()
        except (AssertionError, ValueError):  # its refusals; a compiler's failure is a RuntimeError
            return False
        reserved = gpu.shared_per_sm - gpu.shared_per_block
        shared_bytes = humming("ops").get_kernel_smem_size(kernel) + reserved
        return tuning.get("num_ctas_per_sm", 1) * shared_bytes <= gpu.shared_per_sm

    def contenders(self, tunings: Sequence[dict[str, Any]], gpu: jit.Gpu) -> Iterator[Contender]:
        tensors, forward = dict(self.layer.named_parameters()), humming("forward").humming_forward
        count, launches = rotation(sum(each.nbytes for each in tensors.values()), gpu.l2_bytes)
        copies = [{name: each.clone() for name, each in tensors.items()} for _ in range(count)]

        def launch(copy: dict[str, Tensor], tuning: str, x: Tensor, out: Tensor) -> None:
            forward(self.config, x, outputs=out, locks=self.layer.locks, tuning_config=tuning, **copy)

        for tuning in tunings:
            chain = [partial(launch, copies[index % count], json.dumps(tuning)) for index in range(launches)]
            yield Contender(tuning, chain)


class Case:
    """One random matrix in one format, for both sides."""

    def __init__(self, weight_format: str, model: str, name: str, size: tuple[int, int]) -> None:
        self.label = {"format": weight_format, "model": model, "projection": name, "n": size[0], "k": size[1]}
        self.matrix = empty_matrix(layout_of(weight_format).format, *size, harness.gpu(), torch.bfloat16)
        fill_matrix(self.matrix)
        scales = self.matrix.tensors[1]
        scales.copy_(scales.bfloat16())  # Humming keeps FP8's scales in BF16
        self.projection, self.peer = Projection((self.matrix,), (None,)), Peer(weight_format, self.matrix)
        self.tunings: dict[int, list[dict[str, Any]]] = {}  # Humming's that can run, by token count

    def contenders(self, tokens: int, gpu: jit.Gpu) -> Iterator[Contender]:
        shape, copies = self.projection.shape, rotated(self.projection, gpu.l2_bytes)
        for tactic in candidates(shape, tokens, gpu):
            if tactic == Stock() or not unsupported_reason(tactic.check, shape, tokens, gpu):
                launch = partial(project, tactic=tactic, chained=True)
                chain = [lambda x, out, copy=copy, run=launch: run(x, copy, out=out) for copy in copies]
                yield Contender(str(tactic), chain)


def compile_both(cases: Sequence[Case], counts: Sequence[int], alternatives: bool, gpu: jit.Gpu) -> None:
    """Compiles both sides' kernels on every core, and notes each case's tunings."""
    wanted = [
        (case, n, each) for n in counts for case in cases for each in case.peer.tunings(n, alternatives)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = pool.map(lambda job: job[0].peer.builds(job[2], gpu), wanted)
        compile_candidates((case.projection for case in cases), counts, gpu)
        for (case, tokens, tuning), can_run in zip(wanted, built, strict=True):
            if can_run:
                case.tunings.setdefault(tokens, []).append(tuning)
            elif tuning in case.peer.tunings(tokens, alternatives=False):
                sys.exit(f"Humming cannot run its own choice for {case.label}: {tuning}")


class Race:
    """An input for a matrix, with the answer in FP32. `faults` gathers the contenders that fail."""

    def __init__(self, matrix: QuantizedMatrix, tokens: int, stopwatch: Stopwatch) -> None:
        self.x = torch.randn(tokens, matrix.shape[1], device=matrix.device, dtype=matrix.dtype)
        self.expected = self.x.float() @ matrix.dequantize().T
        self.out, self.stopwatch = torch.empty_like(self.expected, dtype=matrix.dtype), stopwatch
        self.faults: list[str] = []

    def error(self) -> float:
        return float((self.out - self.expected).norm() / self.expected.norm())

    def time(self, contender: Contender) -> Timing:
        """Leaves the chain's last output, to be checked."""
        contender.chain[0](self.x, self.out)  # loads the kernel
        self.out.fill_(torch.nan)
        return self.stopwatch.time(
            lambda: [launch(self.x, self.out) for launch in contender.chain], per=len(contender.chain)
        )

    def side(self, name: str, contenders: Iterator[Contender]) -> dict[str, Any]:
        """The figures of a side's fastest contender, from another sample than the one that chose it."""
        trials = []
        for contender in contenders:
            try:
                timing, error = self.time(contender), self.error()
            except KernelError as failure:
                self.faults.append(f"{name}, {contender.config}: {first_line(failure)}")
                continue
            if error < TOLERANCE:
                trials.append((timing.us, contender))
            else:
                self.faults.append(f"{name}, {contender.config}: its error is {error:.2g}")
        if not trials:
            sys.exit("\n".join([f"none of {name} gives the right output", *self.faults]))
        _, best = min(trials, key=lambda trial: trial[0])
        timing, error = self.time(best), self.error()
        if not error < TOLERANCE:
            self.faults.append(f"{name}, {best.config}: its error is {error:.2g} when timed again")
        return {
            f"{name}_us": timing.us,
            f"{name}_config": best.config,
            name: {
                "spread_us": timing.spread_us,
                "error": round(error, 5),
                "tried": len(trials),
            },
        }


def measure(case: Case, tokens: int, stopwatch: Stopwatch, gpu: jit.Gpu) -> dict[str, Any]:
    race = Race(case.matrix, tokens, stopwatch)
    peer = race.side("humming", case.peer.contenders(case.tunings[tokens], gpu))
    ours = race.side("ours", case.contenders(tokens, gpu))
    for fault in race.faults:
        print(fault, file=sys.stderr)
    return {
        **case.label,
        "tokens": tokens,
        "speedup": round(peer["humming_us"] / ours["ours_us"], 3),
        **peer,
        **ours,
        "humming_weights": str(case.peer.config.b_dtype),
        "faults": race.faults,
    }


def geometric_means(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Humming's time over ours, for each format."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        ratios.setdefault(row["format"], []).append(row["humming_us"] / row["ours_us"])
    return {name: round(statistics.geometric_mean(each), 3) for name, each in ratios.items()}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 8))
    parser.add_argument(
        "--no-alternatives", action="store_true", help="only Humming's own choice, with PDL and without"
    )
    parser.add_argument("--compile-only", action="store_true", help="fill both sides' caches, and stop")
    options, device = parser.parse_args(), harness.gpu()
    if min(options.tokens) < 1:
        parser.error("--tokens must be at least 1")
    gpu, counts = jit.gpu_of(device), [*dict.fromkeys(options.tokens)]
    torch.manual_seed(0)
    cases = [
        Case(weight_format, model, name, size)
        for weight_format in options.formats
        for model in options.models
        for size, name in sizes_of(model).items()
    ]
    spent = harness.seconds(partial(compile_both, cases, counts, not options.no_alternatives, gpu))
    harness.shown({"compile_s": round(spent, 1)})
    if options.compile_only:
        return
    stopwatch, rows = Stopwatch(device), list[dict[str, Any]]()
    try:
        for case in cases:
            for tokens in counts:
                rows.append(harness.shown(measure(case, tokens, stopwatch, gpu)))
    finally:  # what was measured outlasts a failure
        results = {
            "humming": humming().__version__,
            "complete": len(rows) == len(cases) * len(counts),
            "disturbed": stopwatch.disturbed,
            "geometric_mean": harness.shown(geometric_means(rows)),
        }
        harness.write(results | {"rows": rows}, options.output)
    if faults := sum(len(row["faults"]) for row in rows):
        sys.exit(f"{faults} contenders failed or gave a wrong output")


if __name__ == "__main__":
    main()
