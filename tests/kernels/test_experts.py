import dataclasses

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3NextConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextSparseMoeBlock

from specialized_decode.kernels.experts_decode import experts_decode
from specialized_decode.kernels.experts_prefill import experts_prefill
from specialized_decode.operands import ExpertWeights, Norm, SharedExpert
from specialized_decode.reference import experts as reference
from specialized_decode.reference.glue import rms_norm

from ..tensors import NAN, error, in_fp64, mapped, random, same_bits

# hidden, experts, top-k, inner, shared inner, whether the shares are normalized
ODD, BARE, MANY = (200, 5, 2, 72, 136, True), (136, 40, 3, 40, 0, False), (64, 300, 10, 8, 8, False)
ONE = (120, 7, 1, 40, 0, False)
SHIPPED, WITHOUT_SHARED = (2048, 256, 8, 512, 512, True), (2048, 128, 8, 768, 0, True)


def make(sizes, device, dtype=torch.bfloat16):
    hidden, count, top_k, inner, shared, normalizes = sizes

    def draw(*shape):
        return random(*shape, device=device, dtype=dtype, scale=shape[-1] ** -0.5)

    own = (
        SharedExpert(draw(shared, hidden), draw(shared, hidden), draw(hidden, shared), draw(1, hidden))
        if shared
        else None
    )
    norm = Norm(
        random(hidden, device=device, dtype=dtype, scale=0.3) + (not shared), 1e-6, offset=bool(shared)
    )
    return ExpertWeights(
        norm,
        draw(count, hidden),
        draw(count, 2 * inner, hidden),
        draw(count, hidden, inner),
        own,
        top_k,
        normalizes,
    )


def clear_rows(count, weights):
    """Small against the experts' output, and with no near-tie for the last expert, which rounding could
    decide either way.
    """
    rows = random(
        8 * count + 40,
        weights.router.shape[1],
        device=weights.router.device,
        dtype=weights.router.dtype,
        scale=0.1,
    )
    rows = rows[reference.margins(rows, weights) > 0.03][:count]
    assert len(rows) == count
    return rows


@torch.no_grad()
def with_transformers(hidden, weights):
    spec, shared = weights.spec, weights.shared
    config = (Qwen3NextConfig if shared else Qwen3MoeConfig)(
        hidden_size=hidden.shape[1],
        num_experts=spec.count,
        num_experts_per_tok=spec.top_k,
        moe_intermediate_size=spec.inner,
        norm_topk_prob=weights.normalizes,
        experts_implementation="eager",
        **({"shared_expert_intermediate_size": spec.shared_inner} if shared else {}),
    )
    with torch.device("meta"):
        block = (Qwen3NextSparseMoeBlock if shared else Qwen3MoeSparseMoeBlock)(config)
    state = {
        "gate.weight": weights.router,
        "experts.gate_up_proj": weights.gate_up,
        "experts.down_proj": weights.down,
    }
    names = (
        "shared_expert.gate_proj",
        "shared_expert.up_proj",
        "shared_expert.down_proj",
        "shared_expert_gate",
    )
    block.load_state_dict(
        state | {f"{name}.weight": each for name, each in zip(names, shared or (), strict=False)}, assign=True
    )
    return hidden + block(rms_norm(hidden, weights.norm)[None])[0]


def assert_as_exact_as_transformers(out, hidden, weights):
    if (
        weights.gate_up.numel() < 2**26
    ):  # the sizes of `make sanitize`: racecheck aborts in transformers' BF16 layer on a GPU
        hidden, weights = mapped(torch.Tensor.cpu, (hidden, weights))
    exact = with_transformers(*in_fp64((hidden, weights)))
    assert error(out, exact) <= max(1e-5, 1.5 * error(with_transformers(hidden, weights), exact))


def live(hidden):
    return torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)


@pytest.mark.parametrize("sizes", [ODD, BARE], ids=str)
def test_the_reference_is_transformers_own(sizes):
    hidden = clear_rows(9, weights := make(sizes, "cpu", torch.float32))
    assert_as_exact_as_transformers(reference.experts(hidden, weights), hidden, weights)


@pytest.mark.parametrize(
    ("sizes", "tokens"), [(ODD, 1), (ODD, 27), (BARE, 1), (BARE, 8), (MANY, 3), (BARE, 64), (ONE, 2)], ids=str
)
def test_decode_is_as_exact_as_transformers(device, sizes, tokens):
    hidden = clear_rows(tokens, weights := make(sizes, device))
    assert_as_exact_as_transformers(experts_decode(hidden, weights, live(hidden)), hidden, weights)


@pytest.mark.parametrize(("inner", "run"), [(96, 32), (40, 40)])
def test_decode_takes_up_before_gate_as_flashinfer_keeps_them(device, inner, run):
    hidden = clear_rows(3, weights := make((136, 6, 2, inner, 8, True), device))
    gate, up = (each.unflatten(1, (-1, run)) for each in weights.gate_up.chunk(2, dim=1))
    theirs = dataclasses.replace(weights, gate_up=torch.stack([up, gate], 2).flatten(1, 3), up_first=run)
    assert same_bits(*(experts_decode(hidden, each, live(hidden)) for each in (theirs, weights)))
    assert same_bits(*(reference.experts(hidden, each) for each in (theirs, weights)))


def test_decode_without_pdl(device, before_hopper):
    hidden = clear_rows(4, weights := make(ODD, device))
    assert_as_exact_as_transformers(experts_decode(hidden, weights, live(hidden)), hidden, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [SHIPPED, WITHOUT_SHARED], ids=str)
def test_the_shipped_sizes_and_their_replays(sizes):
    weights = make(sizes, "cuda")
    for tokens in (1, 8, 64):
        hidden = clear_rows(tokens, weights)
        outs = [experts_decode(hidden, weights, live(hidden)) for _ in range(50)]
        assert_as_exact_as_transformers(outs[0], hidden, weights)
        assert all(same_bits(out, outs[0]) for out in outs)
    hidden = clear_rows(700, weights)
    assert_as_exact_as_transformers(experts_prefill(hidden.clone(), weights), hidden, weights)


@pytest.mark.parametrize("sizes", [ODD, BARE], ids=str)
def test_a_row_depends_on_no_other_row_and_no_other_expert(device, sizes):
    hidden = clear_rows(12, weights := make(sizes, device))
    expected, slots = experts_decode(hidden, weights, live(hidden)), live(hidden)
    chosen = (
        (rms_norm(hidden[5].float(), weights.norm) @ weights.router.float().T)
        .topk(weights.top_k)
        .indices.tolist()
    )
    for expert in set(range(len(weights.router))) - set(chosen):
        weights.gate_up[expert] = weights.down[expert] = NAN
    hidden[0], hidden[7], slots[[1, 6, 11]] = NAN, float("inf"), -1
    out = experts_decode(hidden, weights, slots)
    assert same_bits(out[5], expected[5]) and out[[1, 6, 11]].isfinite().all()
    assert experts_decode(hidden, weights, torch.full_like(slots, -1))[1:7].isfinite().all()


def test_the_lower_expert_wins_a_tie(device):
    hidden = clear_rows(2, weights := make(BARE, device))
    weights.router.zero_()
    weights.down[weights.top_k :] = NAN
    out = experts_decode(hidden, weights, live(hidden))
    assert out.isfinite().all() and not same_bits(out, hidden)


@pytest.mark.gpu
def test_an_expert_beyond_two_billion_weights():
    weights = make((4096, 2, 1, 1024, 0, True), "cuda")
    hidden, count = clear_rows(4, weights), 520
    router, gate_up, down = (
        each.new_zeros(count, *each.shape[1:]) for each in (weights.router, weights.gate_up, weights.down)
    )
    weights.router[1] = -weights.router[0]  # so that one of the two is above the others' zero
    router[-2:], gate_up[-2:], down[-2:] = weights.router, weights.gate_up, weights.down
    large = ExpertWeights(weights.norm, router, gate_up, down, None, 1, True)
    assert same_bits(
        experts_decode(hidden, large, live(hidden)), experts_decode(hidden, weights, live(hidden))
    )
    assert same_bits(experts_prefill(hidden.clone(), large), experts_prefill(hidden.clone(), weights))


@pytest.mark.parametrize(("sizes", "tokens"), [(ODD, 1), (ODD, 190), (BARE, 9), (ONE, 5)], ids=str)
def test_prefill_is_as_exact_as_transformers(triton_target, sizes, tokens):
    hidden = clear_rows(tokens, weights := make(sizes, *triton_target))
    assert_as_exact_as_transformers(experts_prefill(hidden.clone(), weights), hidden, weights)
