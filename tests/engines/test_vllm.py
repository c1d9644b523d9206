"""The plug-in in vLLM's own wheel, loaded through its entry point. `make test-engines` sets the environment."""

import importlib.util
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton.language as tl
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn_layer
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager, ModelCudaGraphManager

import specialized_decode as sd
from specialized_decode.hosts.engines.shapes import merged_shapes
from specialized_decode.plan import Choice
from specialized_decode.tactics import Shape, Skinny

from ..planner.plans import ENVIRONMENT
from ..tensors import NAN, error, random, same_bits
from .standing_in import logged, routed_shapes, save_config, stand_in
from .vllm_worker import Worker, start_rank

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE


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


def loaded(config, *change):
    (worker := Worker(config, *change)).load_model()
    return worker.model


def decode(tokens, width=1):
    return BatchExecutionDescriptor(FULL, tokens, tokens // width, uniform_token_count=width)


def capture(config, descs, forward, trial=None):
    """vLLM's own loop over its graphs. Without a GPU, a capture simply runs."""
    manager = object.__new__(ModelCudaGraphManager)
    modes = {mode: [desc for desc in descs if desc.cg_mode == mode] for mode in (PIECEWISE, FULL)}
    unused = dict.fromkeys(["device", "pool", "ubatch_runner", "_capture_mem_samples"])
    vars(manager).update(unused, vllm_config=config, graphs={}, _capture_descs=modes, use_breakable_cg=False)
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
    descs += [BatchExecutionDescriptor(mode, 2, None if mode == PIECEWISE else 2) for mode in (FULL, PIECEWISE)]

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
        "INFO specialized-decode routed, by size (projections+GDN), in ModelCudaGraphManager: "
        "1: 2+0, 4: 2+0; 3 other graphs: none",
        "WARNING specialized-decode routed nothing in the 0 full decode graphs of ModelCudaGraphManager",
    ]


def test_the_shapes_of_a_plan_made_ahead_are_the_engines_own(config, launches):
    assert routed_shapes(loaded(config)) == sorted(merged_shapes(config.model_config.hf_config, "vllm", 1), key=str)


def test_the_head_is_routed_after_a_decode_graph_and_not_after_a_prefill(config, launches):
    model, hidden = loaded(config), random(2, 128)
    mixed = BatchExecutionDescriptor(FULL, 2, 2)
    manager = capture(config, [decode(2), mixed], lambda *_: None)
    expected, counts = model.compute_logits(hidden), []
    for desc in (decode(2), None, mixed):
        if desc:
            CudaGraphManager.run_fullgraph(manager, desc)
        assert error(model.compute_logits(hidden), expected) < 0.01
        counts.append(launches.total())
    assert counts == [1, 1, 1]


def test_p5_a_model_that_is_traced_once_still_routes_and_the_compile_cache_knows(config, launches):
    factors = config.compile_factors()
    inner = config.with_hf_config(config.model_config.hf_config)  # as a text model inside a multimodal one has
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
        mlp.gate_up_proj.quant_method.__class__ = type("Quantized", (type(mlp.gate_up_proj.quant_method),), {})
        mlp.down_proj.use_skinny_gemm = True

    layers = loaded(config, change).model.layers
    capture(config, [decode(1)], lambda *_: layers[0].mlp(random(1, 128)))
    assert not launches
    capture(config, [decode(1)], lambda *_: layers[1].mlp(random(1, 128)))
    assert launches


def test_a_named_plan_is_taken_as_far_as_it_goes(config, launches, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", str(path := tmp_path / "plan.json"))
    sd.Plan(ENVIRONMENT, [Choice(Shape((128,), 208), 8, Skinny(20, 4, 2), ())]).save(path)
    with logged("vllm") as lines:
        mlp = loaded(config).model.layers[0].mlp
    capture(config, [decode(1), decode(8)], lambda desc, mode: mlp(random(desc.num_tokens, 128)))
    assert launches == {("skinny", 20): 2} and len(lines) == 1 and "lacks 8 x 128" in lines[0]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch, config: patch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True), "VLLM_BATCH_INVARIANT"),
        (lambda patch, config: patch.setattr(config.compilation_config, "cudagraph_mode", PIECEWISE), "no full decode graph"),
        (lambda patch, config: patch.delattr(CudaGraphManager, "run_fullgraph"), "run_fullgraph has moved"),
        (lambda patch, config: patch.setattr(CudaGraphManager, "capture", lambda self, descs: None), "now takes (self, descs)"),
        (lambda patch, config: patch.setenv("SPECIALIZED_DECODE_PLAN", "absent.json"), "cannot read the plan"),
    ],
)
def test_the_engine_starts_stock_with_one_warning(config, launches, monkeypatch, spoil, reason):
    with logged("vllm") as lines:
        model = loaded(config, lambda model: spoil(monkeypatch, config))
    assert not routed_shapes(model) and not config.additional_config
    assert len(lines) == 1 and lines[0].startswith("WARNING") and reason in lines[0]


@pytest.fixture
def triton_kernels(monkeypatch):
    """On a CPU, vLLM swaps its Triton conv for another, and the interpreter cannot call its `exp`."""
    spec = importlib.util.spec_from_file_location("conv_for_a_gpu", causal_conv1d.__file__)
    with mock.patch.object(type(current_platform), "is_cpu", lambda self: False):
        spec.loader.exec_module(conv := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(gdn_layer, "causal_conv1d_update", conv.causal_conv1d_update)
    monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))


@pytest.mark.parametrize("dim_first", [False, True])
@pytest.mark.parametrize("spare", [0, 2])
def test_the_gdn_layer_gives_vllms_own_output_and_states(config, launches, triton_kernels, monkeypatch, dim_first, spare):
    """In FP32, which the interpreter needs. With speculation, the conv state has `spare` columns."""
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


def test_t3_two_ranks_take_one_plan_or_none(folder, config):
    command = [sys.executable, "-m", "tests.engines.vllm_worker", folder]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    shapes = sorted(map(str, merged_shapes(config.model_config.hf_config, "vllm", 2)))
    for rank in range(2):
        agreed, failed = json.loads((folder / f"rank{rank}.json").read_text())
        assert agreed["launches"] == [["skinny", 12, 2]] and agreed["shapes"] == shapes and agreed["error"] < 0.01
        assert not failed["launches"] and not failed["shapes"]
        assert failed["log"] == ["WARNING specialized-decode leaves the model stock: on rank 1: division by zero"]
