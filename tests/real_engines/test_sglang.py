"""The plug-in in SGLang's own wheel, loaded through its entry point.

`make test-engines` sets the environment.
"""

from unittest import mock

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import fused_recurrent
from sglang.kernels.ops.gemm import sm12x_bf16_gemv as sm12x
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.attention.linear.kernels import gdn_triton
from sglang.srt.layers.quantization import unquant
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner.shape_key import ShapeKey
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.qwen3_5_text import Qwen3_5ForCausalLM
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_exec, get_parallel, get_spec
from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner

from specialized_decode.integrations.plugin.shapes import merged_shapes

from ..gpus import RTX_5090
from ..tensors import NAN, error, random, same_bits
from .standing_in import logged, randomize, routed_shapes, save_config, stand_in


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_config(made := tmp_path_factory.mktemp("model"))
    load_plugins()
    graphs = CudaGraphConfig(decode=PhaseConfig(backend="full", bs=[1, 2, 8, 128]))
    with (
        get_context().override_server_args(model_path=str(made), device="cpu", cuda_graph_config=graphs),
        torch.no_grad(),
    ):
        ranks = ("tp", "pp", "attn_cp", "attn_tp", "attn_dp", "moe_dp", "moe_ep", "moe_tp")
        get_parallel().override_permanently(**{f"{name}_rank": 0 for name in ranks})
        init_distributed_environment(1, 0, f"file://{made}/store", 0, "gloo")
        initialize_model_parallel()
        yield made


@pytest.fixture
def launches(monkeypatch):
    return stand_in(monkeypatch)


def loaded(folder, change=lambda model: None):
    """SGLang's own model, through the runner's own `initialize`. All else that it sets up needs a GPU."""
    runner = mock.Mock()

    def load_model():
        with (
            set_default_torch_dtype(torch.bfloat16),
            mock.patch("sglang.srt.models.qwen3_5.get_rope"),
        ):  # a compiled op
            runner.model = randomize(Qwen3_5ForCausalLM(ModelConfig(str(folder)).hf_config))
        change(runner.model)

    runner.load_model = load_model
    ModelRunner.initialize(runner)
    return runner.model


def capture(sizes, forward, kind=DecodeCudaGraphRunner):
    """SGLang's own two warm-ups and capture for each size. Without a GPU, a capture simply runs."""
    runner = object.__new__(kind)
    runner.device_module, runner.model_runner = mock.MagicMock(), mock.MagicMock()
    backend = FullCudaGraphBackend(runner)
    runner._capture = lambda: [
        backend.capture_one(ShapeKey(size), lambda size=size: forward(size)) for size in sizes
    ]
    with (
        mock.patch.object(torch.cuda, "CUDAGraph"),
        mock.patch(f"{FullCudaGraphBackend.__module__}._upload_cuda_graph"),
    ):
        runner.capture() if issubclass(kind, DecodeCudaGraphRunner) else runner._capture()


class PrefillRunner:
    pass


def mlp_of(model):
    """Its two linear layers; the activation between them is a compiled op."""
    mlp = model.model.layers[0].mlp
    return lambda x: mlp.down_proj(mlp.gate_up_proj(x)[0][:, :208])[0]


@pytest.mark.parametrize("kind", [DecodeCudaGraphRunner, EAGLEDraftCudaGraphRunner, PrefillRunner])
def test_only_planned_counts_in_decode_graphs_are_routed(folder, launches, kind):
    mlp, inputs, found = mlp_of(loaded(folder)), random(128, 128), {}

    def forward(size):
        before = launches.total()
        found[size] = mlp(inputs[:size]), launches.total() - before

    with logged("sglang") as lines:
        capture([128, 8, 4, 2, 1], forward, kind)
    decodes, before = kind is not PrefillRunner, launches.total()
    assert [count for _, count in found.values()] == [0, 0, 0, 2 * decodes, 2 * decodes]
    for size, (out, count) in found.items():
        assert error(out, mlp(inputs[:size])) < 0.01 if count else same_bits(out, mlp(inputs[:size]))
    line = (
        f"INFO specialized-decode routed, by size (projections+GDN), in {kind.__name__}: 1: 2+0, 2: 2+0; "
        "3 other graphs: none"
    )
    assert lines == [line] * decodes and launches.total() == before


def test_a_verify_graph_has_its_counts_planned_too(folder, launches):
    with get_spec().override(
        speculative_algorithm="EAGLE", speculative_eagle_topk=1, speculative_num_draft_tokens=3
    ):
        mlp = mlp_of(loaded(folder))
    capture([1], lambda size: mlp(random(3, 128)))
    assert launches.total() == 2 * 3


def test_the_shapes_of_a_plan_made_ahead_are_the_engines_own(folder, launches):
    assert routed_shapes(loaded(folder)) == sorted(merged_shapes(save_config(folder), "sglang", 1), key=str)


def test_the_head_is_routed_unless_it_is_to_be_fp32(folder, launches):
    model, hidden, outs = loaded(folder), random(2, 128), []
    expected = model.logits_processor._compute_lm_head(hidden, model.lm_head)
    for model.logits_processor.use_fp32_lm_head in (False, True):
        capture([2], lambda size: outs.append(model.logits_processor._compute_lm_head(hidden, model.lm_head)))
        assert launches.total() == 3 and error(outs[-1], expected) < 0.01
    assert (outs[0].dtype, outs[-1].dtype) == (torch.bfloat16, torch.float32)


class AsOnAGpu(torch.Tensor):
    is_cuda = True


def test_the_gemv_that_is_the_default_on_sm_120_keeps_every_call_that_it_takes(folder, monkeypatch):
    """Its limits are scaled to this model: it takes one token of the wider layer."""
    launches, taken = stand_in(monkeypatch, gpu=RTX_5090), []
    takes = sm12x.use_sm12x_bf16_gemv
    monkeypatch.setattr(sm12x, "MIN_N", 256), monkeypatch.setattr(sm12x, "MAX_M", 1)
    monkeypatch.setattr(sm12x, "use_sm12x_bf16_gemv", lambda x, *rest: takes(x.as_subclass(AsOnAGpu), *rest))
    monkeypatch.setattr(
        sm12x, "sm12x_bf16_gemv", lambda x, weight, bias: taken.append(len(x)) or x @ weight.T
    )
    monkeypatch.setattr(unquant, "get_platform", lambda: mock.Mock(is_sm120=True, is_sm100=False))
    with mock.patch.dict(vars(unquant)):
        unquant.initialize_bf16_gemm_config()
        mlp = mlp_of(loaded(folder))
        taken.clear()
        with logged("sglang") as lines:
            capture([2, 1], lambda size: mlp(random(size, 128)))
    assert taken == [1] * 3 and lines[-1].endswith("1: 1+0, 2: 2+0") and launches.total() == 3 * 3


def test_outside_a_decode_graph_nothing_of_ours_is_launched(folder, launches):
    model, hidden = loaded(folder), random(2, 128)

    def step(size):
        model.logits_processor._compute_lm_head(mlp_of(model)(hidden), model.lm_head)

    capture([2], step)
    assert launches.total() == 3 * 3
    step(2)
    assert launches.total() == 3 * 3


def test_a_traced_layer_still_routes(folder, launches):
    layer, x, outs = loaded(folder).model.layers[0].mlp.gate_up_proj, random(1, 128), []
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert same_bits(compiled(x)[0], layer(x)[0]) and not launches
    with torch.compiler.set_stance("fail_on_recompile"):
        capture([1], lambda size: outs.append(compiled(x)[0]))
    assert launches.total() == 3 and error(outs[-1], layer(x)[0]) < 0.01


def test_packed_decode_gives_sglangs_own_output_and_state(folder, launches, monkeypatch):
    """In FP32, which the interpreter needs."""
    monkeypatch.setattr(
        fused_recurrent, "exp", lambda x: tl.exp(x)
    )  # the interpreter cannot call it as it is
    layer = loaded(folder).model.layers[0].linear_attn
    qkv, a, b = random(4, 256 + 8, dtype=torch.float32).split([256, 4, 4], dim=1)
    pool, slots = (
        random(5, 4, 32, 32, dtype=torch.float32, scale=0.3),
        torch.tensor([4, -1, 0, -1], dtype=torch.int32),
    )
    pool[2] = NAN

    def run(state, **replay):
        weights = {"A_log": layer.A_log.float(), "dt_bias": layer.dt_bias.float(), "scale": 32**-0.5}
        sizes = {"num_v_heads": 4, "head_v_dim": 32}
        return gdn_triton.TritonGDNKernel().packed_decode(
            qkv, a, b, **weights, **sizes, ssm_states=state, cache_indices=slots, **replay
        )

    theirs, ours, outs = pool.clone(), pool.clone(), []
    expected = [run(theirs) for _ in range(3)][-1]
    with logged("sglang") as lines:
        capture([4], lambda size: outs.append(run(ours)))
    assert (
        lines[-1].endswith("4: 0+1") and outs[-1].shape == expected.shape and error(outs[-1], expected) < 1e-5
    )
    assert (
        error(ours[[0, 4]], theirs[[0, 4]]) < 1e-5
        and same_bits(ours[1:4], pool[1:4])
        and not outs[-1][0, 1].any()
    )

    monkeypatch.setattr(gdn_triton, "fused_recurrent_linear_replayssm_decode", replayed := mock.Mock())
    with logged("sglang") as lines:
        capture(
            [4],
            lambda size: run(ours, **{f"replayssm_{name}": pool for name in ("d", "k", "g", "write_pos")}),
        )
    assert replayed.call_count == 3 and "routed nothing" in lines[-1]


def test_deterministic_inference_and_a_moved_seam_leave_it_stock(folder, launches, monkeypatch):
    with logged("sglang") as lines:
        with get_exec().deterministic.override(enable_deterministic_inference=True):
            assert not routed_shapes(loaded(folder))
        monkeypatch.setattr(FullCudaGraphBackend, "capture_one", lambda self, size: None)
        assert not routed_shapes(loaded(folder))
    assert len(lines) == 2 and "deterministic" in lines[0] and "capture_one" in lines[1]
