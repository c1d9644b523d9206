"""On a GPU: the engines' own GDN kernels against ours at their patch points, and our projections in a traced
model's graph.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench import peers
from specialized_decode.integrations.plugin import in_graph
from specialized_decode.integrations.sglang import plugin as sglang
from specialized_decode.integrations.vllm import plugin as vllm
from specialized_decode.spec import GdnSpec
from specialized_decode.tactics import Skinny, SplitK

from ..kernels.gdn_cases import make_case
from ..tensors import NAN, error, random, same_bits

pytestmark = pytest.mark.gpu

SPEC, STEPS = GdnSpec(16, 32, 128, 128, 4), 256
each_case = pytest.mark.parametrize(
    ("rows", "dtype"), [(4, torch.float32), (8, torch.float32), (4, torch.bfloat16)], ids=str
)


@pytest.fixture(scope="module")
def _peers():
    if not (peers.FOLDER / "sglang_recurrent.py").exists():
        peers.fetch()


@pytest.fixture(autouse=True)
def _no_routes(monkeypatch):
    monkeypatch.setattr(in_graph, "_routes", {})


def follow(rows, padding, pools, step, launches):
    """`step(inputs, slots, pool, out)` for each of two pools, the second in a planned graph.

    Rows come and go.
    """
    inputs = make_case(SPEC, rows, "cuda").inputs
    slots, outs = torch.empty(rows, dtype=torch.int32, device="cuda"), random(2, rows, 32, 128, device="cuda")
    slots.fill_(padding)
    with in_graph.Graphs("vllm", "").running(rows):
        step([each.clone() for each in inputs], slots, pools[1], outs[1])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(inputs, slots, pools[1], outs[1])
    assert launches.total() == 2
    for _ in range(STEPS):
        live = torch.rand(rows, device="cuda") < 0.8
        slots.copy_(torch.where(live, torch.randperm(rows, device="cuda") + padding + 1, padding))
        for each in inputs:
            each.normal_()
        outs.fill_(NAN)
        graph.replay()
        step(inputs, slots, pools[0], outs[0])
        assert error(outs[1], outs[0]) < 0.02 and not outs[1][~live].any()
    assert launches.total() == 2


@each_case
@pytest.mark.parametrize("dim_first", [False, True])
def test_gdn_follows_vllms_kernels_on_its_pages(_peers, rows, dtype, dim_first, launches, monkeypatch):
    utils = SimpleNamespace(mamba_utils=SimpleNamespace(is_conv_state_dim_first=lambda: dim_first))
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.mamba", utils)
    (update_conv, recur), weights = peers.gdn_kernels(), make_case(SPEC, 1, "cuda").weights
    conv_bytes, state_bytes = 2 * 3 * SPEC.channels, 32 * 128 * 128 * dtype.itemsize
    pages = torch.zeros(2, rows + 2, conv_bytes + state_bytes + 4096, dtype=torch.uint8, device="cuda")
    pages[:, 0] = pages[:, -1] = pages[:, :, -4096:] = (
        255  # NaN: the null block, an idle slot, and each page's rest
    )

    def views(pool):
        conv = pool[:, :conv_bytes].view(torch.bfloat16).unflatten(1, (-1, 3) if dim_first else (3, -1))
        return conv, pool[:, conv_bytes:-4096].view(dtype).unflatten(1, (32, 128, 128))

    def stock(layer, qkv, b, a, out, metadata):
        (conv, state), slots = layer.kv_cache, metadata.non_spec_state_indices_tensor
        qkv = update_conv(
            qkv,
            conv if dim_first else conv.mT,
            weights.conv_weight,
            weights.conv_bias,
            "silu",
            conv_state_indices=slots,
        )
        recur(
            qkv,
            a,
            b,
            weights.a_log,
            weights.dt_bias,
            weights.scale,
            state,
            out[:, None],
            slots,
            use_qk_l2norm_in_kernel=True,
        )

    def step(inputs, slots, pool, out):
        conv1d = SimpleNamespace(weight=weights.conv_weight[:, None], bias=weights.conv_bias)
        plain = {"use_replayssm": False, "beta_scale": 1.0, "activation": "silu"}
        layer = SimpleNamespace(
            kv_cache=views(pool), conv1d=conv1d, A_log=weights.a_log, dt_bias=weights.dt_bias, **plain
        )
        metadata = SimpleNamespace(num_actual_tokens=rows, non_spec_state_indices_tensor=slots)
        vllm._gdn(stock)(layer, inputs[0], inputs[2], inputs[1], out, metadata)

    follow(rows, 0, pages, step, launches)
    (their_conv, their_state), (conv, state) = map(views, pages[:, 1:-1])
    assert same_bits(conv, their_conv) and error(state, their_state) < 0.02
    assert (pages[1, [0, -1]] == 255).all() and (pages[1, :, -4096:] == 255).all()


@each_case
def test_gdn_follows_sglangs_kernel_on_its_pool(_peers, rows, dtype, launches):
    decode, weights = sglang._gdn(peers.sglang_recurrence()), make_case(SPEC, 1, "cuda").weights
    pools = torch.zeros(2, rows + 1, 32, 128, 128, dtype=dtype, device="cuda")
    pools[:, -1] = NAN

    def step(inputs, slots, pool, out):
        decode(
            *inputs[:3],
            weights.a_log,
            weights.dt_bias,
            weights.scale,
            pool,
            out[:, None],
            slots,
            use_qk_l2norm_in_kernel=True,
        )

    follow(rows, -1, pools, step, launches)
    assert error(pools[1, :-1], pools[0, :-1]) < 0.02 and pools[1, -1].isnan().all()


class Layer(nn.Linear):
    def forward(self, x):
        out = in_graph.linear(self, x, self.bias)
        return super().forward(x) if out is None else out


def test_a_model_traced_at_2048_tokens_routes_at_one(launches):
    model = (
        nn.Sequential(Layer(256, 512), nn.SiLU(), Layer(512, 256))
        .to("cuda", torch.bfloat16)
        .requires_grad_(False)
    )
    for layer in model[::2]:
        in_graph.attach(layer, {1: Skinny(8, 4, 2)})
    compiled = torch.compile(
        model, fullgraph=True, options={"guard_filter_fn": lambda all: [False] * len(all)}
    )
    torch._dynamo.mark_dynamic(prompt := random(2048, 256, device="cuda"), 0)
    assert error(compiled(prompt), model(prompt)) < 0.01 and not launches
    x = prompt[:1].clone()
    with in_graph.Graphs("vllm", "").running(1), torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = compiled(x)
    x.normal_()
    graph.replay()
    assert launches == {"skinny": 4} and error(out, model(x)) < 0.01


def test_a_projection_on_a_side_stream_and_its_dump(tmp_path, monkeypatch):
    """As vLLM runs in_proj_ba beside in_proj_qkvz."""
    wide, narrow = (
        Layer(2048, n, bias=False).to("cuda", torch.bfloat16).requires_grad_(False) for n in (4096, 64)
    )
    in_graph.attach(wide, {4: SplitK(64, 2, 1, 4, 3)}), in_graph.attach(narrow, {4: Skinny(8, 8, 2)})
    x, side = random(4, 2048, device="cuda"), torch.cuda.Stream()

    def step():
        normed = wide(x)[:, :2048].contiguous()
        side.wait_stream(torch.cuda.current_stream())
        first = wide(normed)
        with torch.cuda.stream(side):
            second = narrow(normed)
        torch.cuda.current_stream().wait_stream(side)
        return wide(first[:, :2048]) + second.repeat(1, 64)

    step = in_graph.Graphs("vllm", "").running(4)(step)
    step()
    monkeypatch.setenv("SPECIALIZED_DECODE_DUMP", str(tmp_path))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    monkeypatch.delenv("SPECIALIZED_DECODE_DUMP")
    for _ in range(300):
        x.normal_()
        graph.replay()
        assert same_bits(out, step())
    (dump,) = (path.read_text() for path in tmp_path.glob("*.json") if "trace" not in path.name)
    assert "Skinny(rows=8" in dump and "SplitK(rows=64" in dump
