import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import specialized_decode as sd
from specialized_decode.engine import routing

from ..models import GPU
from ..tensors import NAN, error, random, same_bits


class Method:
    def apply(self, layer, x, bias=None):
        return F.linear(x, layer.weight, bias)


class HostLinear(nn.Module):
    """Built as vLLM's and SGLang's layers are."""

    def __init__(self, k, n, method=None, **place):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(random(n, k, scale=k**-0.5, **place)),
            nn.Parameter(random(n, **place)),
        )
        self.quant_method = method or Method()

    def forward(self, x):
        return self.quant_method.apply(self, x, self.bias)


def captured(module, x):
    """The output of one replay of a host's own planned capture."""
    with torch.no_grad():
        module(x)
        with sd.planned_step(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = module(x)
    graph.replay()
    return out


def assert_linear(out, module, x):
    exact = F.linear(
        x.double(), module.weight.double(), None if module.bias is None else module.bias.double()
    )
    assert (
        out.shape == exact.shape
        and error(out, exact) <= 1.5 * error(F.linear(x, module.weight, module.bias), exact) + 1e-9
    )


def with_attributes(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def linear(k=64, n=32, **options):
    return nn.Linear(k, n, dtype=torch.bfloat16, **options)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Disguised(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("must not be touched")


def disguised():
    module = linear()
    del module.weight
    return with_attributes(
        module, weight=torch.Tensor._make_wrapper_subclass(Disguised, (32, 64), dtype=torch.bfloat16)
    )


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (nn.ReLU, "no weight"),
        (lambda: with_attributes(nn.Module(), qweight=torch.zeros(1)), "GPTQ"),
        (lambda: nn.Linear(64, 32), "float32, not bfloat16"),
        (lambda: nn.Conv1d(8, 8, 4, dtype=torch.bfloat16), "3 dimensions"),
        (lambda: nn.Embedding(64, 32, dtype=torch.bfloat16), "no nn.Linear"),
        (lambda: Scaled(64, 32, dtype=torch.bfloat16), "forward of its own"),
        (lambda: with_attributes(linear(), forward=lambda x: x), "forward has been replaced"),
        (lambda: with_attributes(linear(), forward=linear().forward), "forward has been replaced"),
        (lambda: with_attributes(own := linear(), forward=own.forward), "not on an NVIDIA GPU"),
        (lambda: with_attributes(HostLinear(64, 32), use_skinny_gemm=True), "low-latency GEMM"),
        (lambda: with_attributes(HostLinear(64, 32), weight_scale=torch.ones(1)), "quantized"),
        (lambda: with_attributes(linear(), weight=nn.Parameter(random(64, 32).T)), "not contiguous"),
        (lambda: with_attributes(linear(), weight=nn.Parameter(random(2049)[1:].view(32, 64))), "16-byte"),
        (disguised, "Disguised"),
        (lambda: linear(4097), "not a multiple of 8"),
        (linear, "not on an NVIDIA GPU"),
    ],
)
def test_a_refused_module_is_untouched_and_the_reason_is_given(build, reason):
    module = build()
    before = dict(vars(module))
    routed = sd.route(module)
    assert not routed and reason in routed.reason and reason in str(sd.report(module))
    assert vars(module).keys() == before.keys() and all(
        vars(module)[name] is value for name, value in before.items()
    )


@pytest.mark.parametrize("counts", [[0], [65], 4, ["4"]])
def test_bad_token_counts(counts):
    with pytest.raises(sd.InputError, match="split_k_tokens"):
        sd.route(linear(), counts)


def test_planned_step_nests_and_is_per_thread():
    elsewhere = []
    with pytest.raises(ZeroDivisionError), sd.planned_step():
        with sd.planned_step():
            thread = threading.Thread(target=lambda: elsewhere.append(sd.planned()))
            thread.start(), thread.join()
        assert sd.planned()
        raise ZeroDivisionError
    assert elsewhere == [False] and not sd.planned()


@pytest.mark.parametrize("build", [linear, lambda: HostLinear(64, 32)])
def test_a_route_can_be_copied_and_taken_off(build):
    module, x = build(), random(1, 64)
    expected, attributes = module(x), set(vars(module))
    routing.install(module, routing.Route(routing.projection_of(module).shape, {}))
    twin = copy.deepcopy(module)
    twin.weight.data.zero_()
    assert same_bits(module(x), expected) and same_bits(twin(x), twin.bias[None])
    assert set(vars(sd.restore(module))) == attributes and not vars(getattr(module, "quant_method", Method()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.Linear, HostLinear])
def test_only_planned_counts_in_a_planned_capture_are_routed(kind, launches):
    module = kind(1024, 520, **GPU)
    stock = copy.deepcopy(module)
    assert sd.route(module, split_k_tokens=(4, 17)) and sd.route(module, split_k_tokens=(3,))
    for tokens, kernel in {
        0: None,
        1: "skinny",
        2: "skinny",
        3: None,
        4: "split_k",
        17: "split_k",
        300: None,
    }.items():
        x = random(tokens, 1024, device="cuda")
        launches.clear()
        with sd.planned_step():
            assert same_bits(module(x), stock(x))
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            unplanned = module(x)
        graph.replay()
        assert same_bits(unplanned, stock(x)) and not launches
        out = captured(module, x)
        assert dict(launches) == ({kernel: 1} if kernel else {})
        assert_linear(out, module, x) if kernel else torch.testing.assert_close(out, stock(x), rtol=0, atol=0)
    assert sd.report(module).to_dict()["modules"][0]["launches"] == {1: 1, 2: 1, 4: 1, 17: 1}


@pytest.mark.gpu
def test_views(launches):
    module = nn.Linear(128, 48, **GPU)
    sd.route(module)
    wide = torch.full((2, 6288), NAN, **GPU)
    wide[:, -128:] = x = random(2, 128, device="cuda")
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(2, 128)
    launches.clear()
    dense = captured(module, x)
    assert_linear(dense, module, x)
    for view in (wide[:, -128:], shifted, x.T.contiguous().T, x[:, None], x[None]):
        assert same_bits(captured(module, view), dense.view(*view.shape[:-1], 48))
    assert same_bits(captured(module, x[0]), captured(module, x[:1])[0]) and launches["skinny"] == 8
    assert same_bits(captured(module, x[1].expand(2, -1)), dense[[1, 1]])


@pytest.mark.gpu
def test_layers_that_share_a_method_are_routed_one_by_one(launches):
    method = Method()
    routed, other, x = (
        HostLinear(64, 32, method, **GPU),
        HostLinear(64, 32, method, **GPU),
        random(1, 64, device="cuda"),
    )
    assert sd.route(routed) and routed.quant_method is method
    launches.clear()
    captured(other, x), captured(routed, x)
    assert launches["skinny"] == 1

    class Doubling(Method):
        def apply(self, layer, x, bias=None):
            return 2 * super().apply(layer, x, bias)

    assert "something other" in sd.route(HostLinear(64, 32, Doubling(), **GPU)).reason


@pytest.mark.gpu
def test_a_module_that_changed_after_routing_stays_stock():
    module = nn.Linear(64, 32, **GPU)
    sd.route(module)
    x = random(1, 64, device="cuda", dtype=torch.float16)
    with pytest.warns(sd.SlowPathWarning, match="float16"):
        assert same_bits(captured(module.half(), x), module(x))


@pytest.mark.gpu
def test_a_graph_shares_no_memory_with_later_work():
    small, large, x = (
        nn.Linear(7168, 1024, **GPU),
        nn.Linear(8192, 8192, **GPU),
        random(4, 7168, device="cuda"),
    )
    sd.route(small, (4,)), sd.route(large, (64,))
    graph = sd.capture(small, x)
    first = graph(x)
    sd.capture(large, many := random(64, 8192, device="cuda"))(many)
    markers = [torch.full((2**size,), 7.0, device="cuda") for size in range(8, 24) for _ in range(4)]
    assert same_bits(graph(x), first) and all((marker == 7).all() for marker in markers)
    assert_linear(first, small, x)


@pytest.mark.gpu
def test_two_graphs_overlap_on_two_streams(launches):
    modules, inputs = [nn.Linear(7168, 1024, **GPU) for _ in "ab"], random(2, 4, 7168, device="cuda")
    assert all(sd.route(module, (4,)) for module in modules)
    launches.clear()
    graphs = [
        sd.capture(lambda x, m=m: torch.stack([m(x) for _ in range(16)]), x)
        for m, x in zip(modules, inputs, strict=True)
    ]
    alone, streams = (
        [graph(x) for graph, x in zip(graphs, inputs, strict=True)],
        [torch.cuda.Stream() for _ in "ab"],
    )
    wrong = torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    for _ in range(1000):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                wrong[i] += (graphs[i](inputs[i]) != alone[i]).sum()
    torch.cuda.synchronize()
    assert launches["split_k"] == 32 and not wrong.any()
