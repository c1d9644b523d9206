"""No kernel reads, before its wait, what a slow producer has yet to write."""

import ctypes

import pytest
import torch

from specialized_decode import jit
from specialized_decode.formats import Int4
from specialized_decode.kernels.attention_decode import attention_decode
from specialized_decode.kernels.experts_decode import experts_decode
from specialized_decode.kernels.gdn_decode import gdn_decode
from specialized_decode.kernels.gdn_verify import gdn_verify
from specialized_decode.kernels.projection import project
from specialized_decode.kernels.tokens import advance_greedy, partial_argmax
from specialized_decode.operands import CANDIDATES, DecodeMetadata, GdnState, PendingUpdate, Projection
from specialized_decode.tactics import Mixed, Packed, Skinny, SplitK, Stream, Wide

from ..matrices import quantized
from ..tensors import random
from . import test_attention, test_experts, test_lora, test_packing, test_projection
from .gdn_cases import SHIPPED, make_case

pytestmark = pytest.mark.gpu


class SlowCopy(jit.Kernel):
    """Releases its dependents, idles for `cycles`, then copies. It never waits for its own producer."""

    source = """
        namespace config { constexpr bool kFp16 = false; }
        #include <common/common.cuh>
        struct Params { const uint4* from; uint4* to; i64 count, cycles; };
        extern "C" __global__ void sd_slow_copy(const __grid_constant__ Params p) {
          release_dependents();
          for (const i64 start = clock64(); clock64() - start < p.cycles;) {}
          for (i64 i = blockIdx.x * 256 + threadIdx.x; i < p.count; i += gridDim.x * 256) p.to[i] = p.from[i];
        }
    """


def slow_copy(source, target, cycles, overlap):
    params = (ctypes.c_int64 * 4)(source.data_ptr(), target.data_ptr(), source.nbytes // 16, cycles)
    jit.launch(SlowCopy("slow_copy", 256, 0, 32, ()), params, (8,), source.device, overlap=overlap)


def wrong_replays(late, consume, replays=10_000):
    """`consume` gets copies of the tensors `late`, which hold all ones (NaN, or -1) until a slow producer is
    done.
    """
    sizes = [-(-tensor.nbytes // 16) * 16 for tensor in late]
    source, arena = torch.zeros(2, sum(sizes), dtype=torch.uint8, device="cuda")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no PDL")

    def views(memory):
        return [
            part[: t.nbytes].view(t.dtype).view(t.shape)
            for part, t in zip(memory.split(sizes), late, strict=True)
        ]

    for view, tensor in zip(views(source), late, strict=True):
        view.copy_(tensor)
    slow_copy(source, arena, 0, overlap=False)
    torch.cuda.synchronize()
    expected, wrong = consume(*views(arena)).clone(), torch.zeros((), dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(100):
            arena.fill_(255)
            slow_copy(source, arena, 20_000, overlap=False)
            wrong += (consume(*views(arena)) != expected).any()
    for _ in range(replays // 100):
        graph.replay()
    return wrong.item()


def test_a_kernel_that_does_not_wait_is_caught():
    def hasty(x):
        slow_copy(x, out := torch.empty_like(x), 0, overlap=True)
        return out

    assert wrong_replays([random(64, device="cuda")], hasty, 100) > 50


@pytest.mark.parametrize(
    "tactic",
    [
        Skinny(20, 4, 3),
        SplitK(64, 2, 1, 4, 3),
        Stream(20, 1, 3, 1, 2, 4, 2),
        Wide(48, 2, 3),
        Packed(20, 4, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", [0, 16])
def test_projections(tactic, rank):
    projection = test_packing.packed(test_projection.make((180,), 1024, "cuda", residual=True), 20)
    projection = test_lora.adapted(projection, (rank,)) if rank else projection

    def consume(x, residual):
        project(x, projection, out := torch.empty_like(residual), residual, tactic=tactic, chained=True)
        return out

    assert wrong_replays([random(13, 1024, device="cuda"), random(13, 180, device="cuda")], consume) == 0


@pytest.mark.parametrize(
    "tactic",
    [Skinny(20, 4, 3), SplitK(64, 2, 1, 4, 3), Stream(20, 1, 3, 1, 2, 4, 2), Wide(48, 2, 3), None],
    ids=str,
)
def test_in_a_hosts_graph_the_next_kernel_does_not_overtake_the_one_before_ours(tactic):
    """A host's kernel may read, before its wait, whatever its direct predecessor does not write."""
    projection, x = test_projection.make((180,), 1024, "cuda"), random(2, 1024, device="cuda")
    case, slots = make_case(SHIPPED, 2, "cuda"), torch.tensor([3, 1], device="cuda", dtype=torch.int32)
    spare, nowhere = x.new_empty(2, 256), torch.full_like(slots, -1)

    def wrong(chained):
        def consume(late):
            if tactic:
                project(x, projection, spare[:, :180], tactic=tactic, chained=chained)
            else:
                gdn_decode(*case.inputs, case.weights, case.state, slots, nowhere, spare, chained=chained)
            slow_copy(late, out := torch.empty_like(late), 0, overlap=True)
            return out

        return wrong_replays([random(64, device="cuda")], consume, 1000)

    assert wrong(chained=False) == 0 < wrong(chained=True)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("rows", [2, 160])
def test_gdn(chained, rows):
    """In a host's graph, the slots and both states may come late too."""
    case = make_case(SHIPPED, rows, "cuda")
    slots = torch.tensor([3, 1] * (rows // 2), device="cuda", dtype=torch.int32)
    nowhere = torch.full_like(slots, -1)

    def consume(qkv, a, b, z, slots=slots, recurrent=case.state.recurrent, conv=case.state.conv):
        out = torch.empty_like(z)
        gdn_decode(
            qkv, a, b, z, case.weights, GdnState(recurrent, conv), slots, nowhere, out, chained=chained
        )
        return out

    assert wrong_replays([*case.inputs, *([] if chained else [slots, *case.state])], consume) == 0


def test_gdn_verify():
    case, rows = (
        make_case(SHIPPED, 4, "cuda"),
        DecodeMetadata(*torch.ones(2, 4, device="cuda", dtype=torch.int32), 4),
    )
    pending = PendingUpdate(torch.empty(4, 2, 260, device="cuda"), random(4, SHIPPED.channels, device="cuda"))

    def consume(*inputs):
        gdn_verify(inputs, case.weights, case.state, pending, rows, out := torch.empty_like(inputs[3]))
        return out

    assert wrong_replays(case.inputs, consume) == 0


@pytest.mark.parametrize("width", [1, 8])
def test_attention_and_its_merge(width):
    qkv, weights, pages = test_attention.make(test_attention.QWEN3_5, width, [700], "cuda")
    inputs = torch.tensor([[0] * width, range(700, 700 + width)], device="cuda", dtype=torch.int32)
    rows = DecodeMetadata(*inputs, width)
    assert wrong_replays(qkv, lambda q, k, v: attention_decode(q, k, v, weights, pages, rows)) == 0


def test_experts_whose_down_projection_reads_the_router_early():
    weights = test_experts.make((2048, 32, 4, 256, 256, True), "cuda")
    rows = [test_experts.clear_rows(3, weights) for _ in "ab"]
    slots = test_experts.live(rows[0])

    def consume(hidden):
        out = experts_decode(hidden, weights, slots).clone()
        experts_decode(rows[1], weights, slots)  # leaves other logits in the same memory
        return out

    assert wrong_replays(rows[:1], consume) == 0


def test_greedy_choice():
    tokens, positions = torch.zeros(2, 3, device="cuda", dtype=torch.int32)
    output_ring = torch.zeros(4, 3, dtype=torch.int32, pin_memory=True)
    candidates = torch.zeros(3, CANDIDATES, dtype=torch.int64, device="cuda")

    def consume(logits):
        partial_argmax(logits, candidates)
        advance_greedy(candidates, tokens, positions, output_ring)
        return tokens

    assert wrong_replays([random(3, 9001, device="cuda")], consume) == 0


@pytest.mark.parametrize(
    "tactic",
    [Skinny(24, 4, 3), SplitK(64, 2, 1, 4, 3), Mixed(32, 2, 2, 1, 2, 2, 1), Mixed(48, 1, 4, 2, 1)],
    ids=str,
)
def test_quantized_projections(tactic):
    projection = Projection((quantized(Int4(32, True), 180, 1024, "cuda"),), (None,), residual=True)
    test_projection.skip_without_hardware(tactic, torch.device("cuda"))

    def consume(x, residual):
        project(x, projection, out := torch.empty_like(residual), residual, tactic=tactic, chained=True)
        return out

    assert not wrong_replays([random(4, 1024, device="cuda"), random(4, 180, device="cuda")], consume)
