import collections
import dataclasses
import math
import os
import shutil
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported

from specialized_decode import jit
from specialized_decode.formats import Packed12
from specialized_decode.planner import timing
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import Stock

from . import emulator, graphs

_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
_GPU_BYTES_A_WORKER = 10 * 10**9


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C
    if _IS_WORKER:
        torch.set_num_threads(1)  # the workers already take every core


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """GPU tests get as many workers as the card has memory for. With none, pytest runs them itself."""
    cores = yield
    if not config.option.markexpr.startswith("gpu"):
        return cores
    if not torch.cuda.is_available() or config.option.capture == "no":  # -s does not reach a worker
        return 0
    return min(cores, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_A_WORKER)


def pytest_addoption(parser):
    parser.addoption(
        "--checkpoint",
        action="append",
        default=[],
        help="a model folder for the GPU accuracy tests; may be repeated",
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. The workers share their cubins, and not their plans."""
    os.environ["SPECIALIZED_DECODE_CACHE"] = str(cache := tmp_path_factory.mktemp("cache"))
    os.environ.pop("SPECIALIZED_DECODE_PLAN", None)
    if _IS_WORKER:
        (cubins := tmp_path_factory.getbasetemp().parent / "cubins").mkdir(exist_ok=True)
        (cache / "cubins").symlink_to(cubins)


@pytest.fixture(autouse=True)
def _noisy_timings(request, monkeypatch):
    """On a shared GPU every timing is noisy. The planner would warn, and leave our kernels out for stock's.

    Any tactic is as right as the fastest, so here it takes whichever measured best.
    """
    if _IS_WORKER and request.node.get_closest_marker("gpu") and not request.node.get_closest_marker("alone"):
        monkeypatch.setattr(timing, "_NOISY", math.inf)
        monkeypatch.setattr(timing.Timing, "beats", lambda *_: True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def graph_counts(monkeypatch):
    """On a CPU, steps are recorded and replayed by a stand-in.

    Counts the `captures`, and the stand-in's `replays`.
    """
    counts, real = collections.Counter(), graphs.graphs.GraphRunner.record

    def graph_runner_for(device):
        return graphs.graphs.GraphRunner(device) if device.type == "cuda" else graphs.GraphRunner(counts)

    monkeypatch.setattr(graphs.graphs, "graph_runner_for", graph_runner_for)
    monkeypatch.setattr(
        graphs.graphs.GraphRunner,
        "record",
        lambda *args, **options: counts.update(["captures"]) or real(*args, **options),
    )
    return counts


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECIALIZED_DECODE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where a CUDA kernel runs: on the GPU, and in the emulator."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    monkeypatch.setattr(jit, "launch", emulator.launch)
    monkeypatch.setattr(jit, "tensor_map", emulator.tensor_map)
    monkeypatch.setattr(jit, "gpu_of", lambda device: emulator.GPU)
    return torch.device("cpu")


@pytest.fixture
def before_hopper(device, monkeypatch):
    """The launchers see a GPU without PDL and clusters."""
    gpu = dataclasses.replace(jit.gpu_of(device), pdl=False, clusters=False)
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(jit.driver, "gpu_of", lambda device: gpu)


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_target(request):
    """The device and dtype for a Triton kernel.

    The interpreter's BF16 arithmetic is wrong, so it gets FP32.
    """
    if request.param == "cuda":
        return torch.device("cuda", 0), torch.bfloat16
    if torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    return torch.device("cpu"), torch.float32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Where a whole model runs: in FP32 on the references, and in BF16 on the GPU."""
    return {"device": request.param, "dtype": torch.bfloat16 if request.param == "cuda" else torch.float32}


@pytest.fixture
def only_packed(monkeypatch):
    """Steps take a packed tactic wherever there is one, and stock elsewhere.

    On small models the planner may not.
    """

    def tactics(planning, model, tokens):
        shapes, gpu = {site.projection.shape for site in model.linears()}, jit.gpu_of(model.embedding.device)
        return {
            shape: candidates(shape, tokens, gpu)[-1] if shape.packed_rows else Stock() for shape in shapes
        }

    monkeypatch.setattr("specialized_decode.planner.step_planning.StepPlanning.tactics", tactics)


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of each CUDA kernel. Those on packed weights count as `packed`."""
    counts, launch = collections.Counter(), jit.launch

    def counting(kernel, *args, **options):
        weights = dict(kernel.constants).get("Weights")
        if jit.driver._gathered.kernels is None:  # else it is only compiled
            counts["packed" if weights and weights.name == Packed12.struct else kernel.stem] += 1
        launch(kernel, *args, **options)

    monkeypatch.setattr(jit, "launch", counting)
    return counts
