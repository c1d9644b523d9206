"""The plug-in in vLLM's own wheel, loaded through its entry point.

`make test-engines` sets the environment.
"""

import contextlib
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.compilation.wrapper import remove_bytecode_hooks
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_grid
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn_layer
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CudaGraphManager,
    ModelCudaGraphManager,
)

import specialized_decode as sd
from specialized_decode.engine import routing
from specialized_decode.errors import ToolchainError
from specialized_decode.integrations.plugin.shapes import CAPTURE_SIZES, merged_shapes
from specialized_decode.ops import eligibility
from specialized_decode.plan import Choice
from specialized_decode.planner.making import Planner
from specialized_decode.tactics import Shape, Skinny, SplitK, Stock

from ..gpus import B200
from ..planner.plans import ENVIRONMENT
from ..tensors import NAN, error, random, same_bits
from .standing_in import logged, routed_shapes, save_config, stand_in
from .vllm_steps import use_triton_gdn
from .vllm_worker import Worker, start_rank

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
WORKERS = []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_config(made := tmp_path_factory.mktemp("model"))
    return made


@pytest.fixture(scope="module")
def _started(folder):
    return start_rank(folder)


@pytest.fixture
def config(_started):
    _started.additional_config.clear()
    with set_current_vllm_config(_started), torch.no_grad():
        yield _started


@pytest.fixture
def launches(monkeypatch):
    return stand_in(monkeypatch)


@pytest.fixture(autouse=True)
def _stock_head(monkeypatch):
    """A test with a draft wraps it."""
    monkeypatch.setattr(UnquantizedEmbeddingMethod, "apply", UnquantizedEmbeddingMethod.apply)


def loaded(config, *change, drafts=False):
    """The model of the CPU, which has no whole step. Its worker lasts until the next, as in an engine."""
    (worker := Worker(config, *change, drafts=drafts)).load_model()
    WORKERS[:] = [worker]
    return worker.model


def decode(tokens, width=1):
    return BatchExecutionDescriptor(FULL, tokens, tokens // width, uniform_token_count=width)


def capture(config, descs, forward, trial=None):
    """vLLM's own loop over its graphs. Without a GPU, a capture simply runs."""
    manager = object.__new__(ModelCudaGraphManager)
    modes = {mode: [desc for desc in descs if desc.cg_mode == mode] for mode in (PIECEWISE, FULL)}
    unused = dict.fromkeys(["device", "pool", "ubatch_runner", "_capture_mem_samples"])
    vars(manager).update(unused, vllm_config=config, graphs={}, _capture_descs=modes, use_breakable_cg=False)
    manager.compilation_config, manager.max_num_reqs = config.compilation_config, 128
    manager._capture_stream, manager._max_full_descs_to_capture = lambda desc: None, trial
    fakes = dict.fromkeys(["graph_capture", "capture_pool"], mock.MagicMock())
    with (
        mock.patch.multiple(cudagraph_utils, **fakes),
        mock.patch.multiple(torch.cuda, graph=mock.MagicMock(), CUDAGraph=mock.Mock()),
    ):
        CudaGraphManager.capture(manager, lambda desc: lambda mode: forward(desc, mode))
    return manager


def test_only_planned_counts_in_full_decode_graphs_are_routed(config, launches):
    model, found = loaded(config), {}
    mlp, inputs = model.model.layers[0].mlp, random(128, 128)
    descs = [decode(1), decode(4, width=2), decode(3), decode(8), decode(128)]
    descs += [
        BatchExecutionDescriptor(mode, 2, None if mode == PIECEWISE else 2) for mode in (FULL, PIECEWISE)
    ]

    def forward(desc, mode):
        before = launches.total()
        found[desc] = mlp(inputs[: desc.num_tokens]), launches.total() - before

    with logged("vllm") as lines:
        capture(config, descs, forward)
        capture(config, descs[-2:], forward)
        capture(config, descs[4:5], forward, trial=1)
    assert [found[desc][1] for desc in descs] == [2, 2, 0, 0, 0, 0, 0]
    for desc, (out, count) in found.items():
        expected = mlp(inputs[: desc.num_tokens])
        assert error(out, expected) < 0.01 if count else same_bits(out, expected)
    assert launches.total() == 8  # two graphs, each with its warm-up; nothing since
    assert lines == [
        "INFO specialized-decode only routes in ModelCudaGraphManager, at sizes 1, 3, 4, 8: "
        "Qwen3_5ForCausalLM is not of a family whose layers in vLLM we know",
        "INFO specialized-decode routed, by size (projections+GDN), in ModelCudaGraphManager: "
        "1: 2+0, 4: 2+0; 3 other graphs: none",
        "WARNING specialized-decode routed nothing in the 0 full decode graphs of ModelCudaGraphManager",
    ]


def test_a_worker_that_has_shut_down_keeps_no_weight_for_us(config, launches):
    (worker := Worker(config)).load_model()
    weight = weakref.ref(worker.model.model.layers[0].mlp.down_proj.weight)
    worker.shutdown()
    remove_bytecode_hooks(worker.model)  # as its own worker does
    del worker.model
    config.compilation_config.static_forward_context.clear()
    gc.collect()
    assert weight() is None


def test_the_shapes_of_a_plan_made_ahead_are_the_engines_own(config, launches):
    """With a draft, whose head is routed."""
    ahead = merged_shapes(config.model_config.hf_config, "vllm", 1)
    assert routed_shapes(loaded(config, drafts=True)) == sorted(ahead, key=str)


@contextlib.contextmanager
def calls_of_ours():
    """The functions of the package that run inside."""
    names, folder = [], str(Path(sd.__file__).parent)

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def test_a_decode_step_runs_no_python_of_ours(config, launches):
    model, hidden = loaded(config), random(2, 128)
    with calls_of_ours() as while_capturing:
        manager = capture(config, [decode(2)], lambda *_: model.model.layers[0].mlp(hidden))
    captured = launches.total()
    with calls_of_ours() as in_a_step:
        CudaGraphManager.run_fullgraph(manager, decode(2))
        model.compute_logits(hidden)
    assert while_capturing and not in_a_step and launches.total() == captured == 4


def test_a_head_that_a_draft_shares_is_routed_inside_a_graph_alone(config, launches):
    model, hidden, outs = loaded(config, drafts=True), random(2, 128), []
    manager = capture(config, [decode(2)], lambda *_: outs.append(model.compute_logits(hidden)))
    assert launches.total() == 2
    CudaGraphManager.run_fullgraph(manager, decode(2))
    assert error(outs[-1], model.compute_logits(hidden)) < 0.01 and launches.total() == 2


def planned_counts(model):
    return sorted(routing.route_of(model.model.layers[0].mlp.down_proj).tactics)


@pytest.mark.parametrize(
    "ahead", [None, CAPTURE_SIZES["vllm"], (1, 2, 4, *range(8, 65, 8))], ids=["none", "default", "coarse"]
)
def test_every_capture_size_of_a_b200_is_planned(config, monkeypatch, tmp_path, ahead):
    """With no plan, one that `plan --host vllm` makes, and one that has only an H100's sizes."""
    stand_in(monkeypatch, gpu=B200, tactic_for=lambda count: SplitK(16, 1, 1, 1, 2))
    sizes = decode_cudagraph_capture_grid(1024)
    monkeypatch.setattr(config.compilation_config, "decode_cudagraph_capture_request_sizes", sizes)
    monkeypatch.setattr(config.scheduler_config, "max_num_seqs", 1024)
    if ahead:
        shapes = merged_shapes(config.model_config.hf_config, "vllm", 1)
        Planner(torch.device("cpu")).for_engine(shapes, ahead).save(tmp_path / "plan.json")
        monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", str(tmp_path / "plan.json"))
    with logged("vllm") as lines:
        counts = planned_counts(loaded(config))
    assert counts == [size for size in sizes if size <= 64] and len(counts) == 21
    assert len(lines) == (ahead is not None and len(ahead) < 21)


@pytest.mark.parametrize(
    ("runner", "answers", "expected"),
    [
        ({"decode_query_len": 3}, {}, {3, 6, 12, 24}),
        ({}, {"get_decode_cudagraph_query_lens": {5: 3}}, {5, 10, 15}),
        ({}, {"get_draft_decode_cudagraph_request_sizes": [3, 5, 6]}, {3, 5, 6}),
        ({"speculator": SimpleNamespace(num_query_per_req=7)}, {}, {7, 14, 28, 56}),
        (
            {"adaptive_verification": object()},
            {"get_varlen_decode_cudagraph_token_sizes": [10, 12]},
            {10, 12},
        ),
    ],
    ids=["verify", "drafts by batch size", "one-token drafts", "block drafts", "adaptive verify"],
)
def test_the_graphs_of_speculative_decoding_have_their_counts_planned(
    config, monkeypatch, runner, answers, expected
):
    stand_in(monkeypatch, tactic_for=lambda count: SplitK(16, 1, 1, 1, 2))
    for name, answer in answers.items():
        monkeypatch.setattr(type(config), name, lambda *_, answer=answer: answer)
    vars((worker := Worker(config)).model_runner).update(runner)
    worker.load_model()
    assert set(planned_counts(worker.model)) == {1, 2, 4, 8} | expected


def test_a_model_that_is_traced_once_still_routes_and_the_compile_cache_knows(config, launches):
    factors = config.compile_factors()
    inner = config.with_hf_config(
        config.model_config.hf_config
    )  # as a text model inside a multimodal one has
    inner_factors = inner.compile_factors()
    mlp = loaded(config, lambda model: setattr(model.model, "vllm_config", inner)).model.layers[0].mlp
    assert config.compile_factors() != factors and inner.compile_factors() != inner_factors
    compiled = torch.compile(
        mlp, backend="aot_eager", fullgraph=True, options={"guard_filter_fn": lambda all: [False] * len(all)}
    )
    torch._dynamo.mark_dynamic(prompt := random(2048, 128), 0)
    assert error(compiled(prompt), mlp(prompt)) < 0.01 and not launches
    outs = []
    with torch.compiler.set_stance("fail_on_recompile"):
        capture(config, [decode(1)], lambda desc, mode: outs.append(compiled(prompt[:1])))
    assert launches.total() == 4 and error(outs[-1], mlp(prompt[:1])) < 0.01


def test_quantized_layers_and_other_gemms_are_left_alone(config, launches):
    def change(model):
        mlp = model.model.layers[0].mlp
        mlp.gate_up_proj.quant_method.__class__ = type(
            "Quantized", (type(mlp.gate_up_proj.quant_method),), {}
        )
        mlp.down_proj.use_skinny_gemm = True

    layers = loaded(config, change).model.layers
    capture(config, [decode(1)], lambda *_: layers[0].mlp(random(1, 128)))
    assert not launches
    capture(config, [decode(1)], lambda *_: layers[1].mlp(random(1, 128)))
    assert launches


def test_a_named_plan_is_taken_and_what_it_lacks_is_planned(config, launches, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", str(path := tmp_path / "plan.json"))
    named = {8: Skinny(20, 4, 2), 2: Stock()}
    sd.Plan(ENVIRONMENT, [Choice(Shape((128,), 208), *each, ()) for each in named.items()]).save(path)
    with logged("vllm") as lines:
        down = loaded(config).model.layers[0].mlp.down_proj
    capture(config, [decode(1), decode(2), decode(8)], lambda desc, mode: down(random(desc.num_tokens, 208)))
    assert launches == {("skinny", 20): 2, ("skinny", 8): 2}
    assert len(lines) == 2 and any(line.endswith("lacks: 128 x 208 at [1, 4] tokens") for line in lines)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch, config: patch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True), "VLLM_BATCH_INVARIANT"),
        (
            lambda patch, config: patch.setattr(config.compilation_config, "cudagraph_mode", PIECEWISE),
            "no full decode graph",
        ),
        (lambda patch, config: patch.delattr(CudaGraphManager, "capture"), "capture has moved"),
        (
            lambda patch, config: patch.setattr(
                eligibility, "check_device", mock.Mock(side_effect=ToolchainError("no NVRTC", "get it"))
            ),
            "get it",
        ),
        (
            lambda patch, config: patch.setattr(CudaGraphManager, "capture", lambda self, descs: None),
            "now takes (self, descs)",
        ),
        (
            lambda patch, config: patch.setenv("SPECIALIZED_DECODE_PLAN", "absent.json"),
            "cannot read the plan",
        ),
    ],
)
def test_the_engine_starts_stock_with_one_warning(config, launches, monkeypatch, spoil, reason):
    with logged("vllm") as lines:
        model = loaded(config, lambda model: spoil(monkeypatch, config))
    assert not routed_shapes(model) and not config.additional_config
    assert len(lines) == 1 and lines[0].startswith("WARNING") and reason in lines[0]


@pytest.mark.parametrize("dim_first", [False, True])
@pytest.mark.parametrize("spare", [0, 2])
def test_the_gdn_layer_gives_vllms_own_output_and_states(config, launches, monkeypatch, dim_first, spare):
    """In FP32, which the interpreter needs. With speculation, the conv state has `spare` columns."""
    use_triton_gdn(monkeypatch)
    for module in (gdn_layer, sys.modules["vllm.model_executor.layers.mamba.mamba_utils"]):
        monkeypatch.setattr(module, "is_conv_state_dim_first", lambda: dim_first)
    layer = loaded(config).model.layers[0].linear_attn.float()
    pages = random(6, 8192, dtype=torch.float32, scale=0.3)
    slots, hidden = torch.tensor([4, 0, 1, 0], dtype=torch.int32), random(4, 128, dtype=torch.float32)
    metadata = GDNAttentionMetadata(0, 0, 4, 4, 0, 0, 4, non_spec_state_indices_tensor=slots)

    def run(memory):
        conv = memory[:, : 256 * (3 + spare)].unflatten(1, (256, -1) if dim_first else (-1, 256))
        layer.kv_cache = (conv, memory[:, 2048 : 2048 + 4096].unflatten(1, (4, 32, 32)))
        with set_forward_context({layer.prefix: metadata}, config):
            return layer.forward_cuda(hidden)

    pages[0] = NAN
    theirs, ours, outs = pages.clone(), pages.clone(), []
    expected = [run(theirs) for _ in "ab"][-1]
    with logged("vllm") as lines:
        capture(config, [decode(4)], lambda *_: outs.append(run(ours)))
    assert lines[-1].endswith("4: 0+1") and error(outs[-1], expected) < 1e-5 and not outs[-1][1].any()
    assert error(ours[1:], theirs[1:]) < 1e-5 and same_bits(ours[[0, 2, 3, 5]], pages[[0, 2, 3, 5]])
    monkeypatch.setattr(layer, "activation", None)
    with logged("vllm") as lines:
        capture(config, [decode(4)], lambda *_: run(ours))
    assert "routed nothing" in lines[-1]


def test_two_ranks_take_one_plan_or_none(folder, config):
    command = [sys.executable, "-m", "tests.real_engines.vllm_worker", folder]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    *layers, _head = merged_shapes(config.model_config.hf_config, "vllm", 2)
    shapes = sorted(map(str, layers))
    for rank in range(2):
        agreed, failed = json.loads((folder / f"rank{rank}.json").read_text())
        assert (
            agreed["launches"] == [["skinny", 12, 2]]
            and agreed["shapes"] == shapes
            and agreed["error"] < 0.01
        )
        assert not failed["launches"] and not failed["shapes"]
        assert failed["log"] == [
            "WARNING specialized-decode leaves the model stock: on rank 1: division by zero"
        ]
