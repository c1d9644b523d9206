import dataclasses

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from specialized_decode import jit
from specialized_decode.kernels import attention_long
from specialized_decode.kernels.attention_decode import attention_append, attention_decode
from specialized_decode.kernels.attention_prefill import attention_prefill
from specialized_decode.operands import (
    PAGE,
    AttentionWeights,
    DecodeMetadata,
    Norm,
    Pages,
    PrefillMetadata,
    PrefillSize,
    Segment,
)
from specialized_decode.reference import attention_decode as decode_reference
from specialized_decode.reference import attention_prefill as prefill_reference

from ..tensors import NAN, error, in_fp64, random, same_bits

# heads, kv heads, head dim, rotary dims, norm offset (None: no norm), gated
QWEN3_5, QWEN3, SMOLLM2, ODD = (
    (4, 1, 256, 64, True, True),
    (4, 2, 128, 128, False, False),
    (9, 3, 64, 64, None, False),
    (10, 1, 48, 12, True, True),
)
families = pytest.mark.parametrize("family", [QWEN3_5, QWEN3, SMOLLM2, ODD], ids=str)


def make(family, tokens, lengths, device, dtype=torch.bfloat16):
    """Inputs, and shuffled pages that hold `lengths` tokens for each slot and NaN everywhere else."""
    heads, kv_heads, dim, rotary, offset, gated = family
    widths = [heads * dim * (1 + gated), kv_heads * dim, kv_heads * dim]
    norms = [
        None
        if offset is None
        else Norm(random(dim, device=device, dtype=dtype, scale=0.3) + (not offset), 1e-6, offset)
        for _ in "qk"
    ]
    frequencies = 1e4 ** -(torch.arange(0, rotary, 2, device=device) / rotary)
    width = (max(lengths) + tokens) // PAGE + 1
    table = torch.randperm(len(lengths) * width, device=device).int().view(-1, width)
    pages = Pages(
        *torch.full((2, table.numel(), kv_heads, PAGE, dim), NAN, device=device, dtype=dtype), table
    )
    for slot, length in enumerate(lengths):
        old = torch.arange(length, device=device)
        for pool in pages[:2]:
            pool[table[slot, old // PAGE].long(), :, old % PAGE] = random(
                length, kv_heads, dim, device=device, dtype=dtype
            )
    qkv = random(tokens, sum(widths), device=device, dtype=dtype, scale=2).split(widths, dim=1)
    return qkv, AttentionWeights(frequencies, 1.1, dim**-0.5, *norms, gated), pages


def as_transformers(qkv, weights, pages, slot, position):
    """One sequence with transformers' rotary and torch's attention, rounding where transformers rounds."""
    dim, dtype, device = pages.keys.shape[3], pages.keys.dtype, pages.keys.device
    q, k, v = (x.unflatten(1, (-1, dim)).transpose(0, 1)[None] for x in qkv)
    q, gate = (q[:, ::2], q[:, 1::2].sigmoid()) if weights.gated else (q, 1)
    if weights.q_norm:
        q, k = (
            F.rms_norm(x.float(), [dim], n.weight.float() + n.offset, n.eps).to(dtype)
            for x, n in [(q, weights.q_norm), (k, weights.k_norm)]
        )
    context = torch.arange(position + q.shape[2], device=device)
    angles = (context[position:, None] * weights.frequencies).repeat(1, 2)[None]
    q, k = apply_rotary_pos_emb(
        q, k, *((x * weights.rotary_scale).to(dtype) for x in (angles.cos(), angles.sin()))
    )
    old = [
        pool[pages.table[slot].long()].transpose(0, 1).flatten(1, 2)[None, :, :position] for pool in pages[:2]
    ]
    k, v = torch.cat([old[0], k], 2), torch.cat([old[1], v], 2)
    behind = context[position:, None] - context
    visible = ((behind >= 0) | (not weights.causal)) & (behind < (weights.window or len(context)))
    visible &= context >= weights.first_seen
    out = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return (out * gate)[0].transpose(0, 1).flatten(1)


def check(out, stock, exact, pages, exact_pages):
    assert error(stock, exact) < 0.03, "the reference and transformers disagree"
    assert error(out, exact) <= max(1e-5, 1.5 * error(stock, exact))
    assert_same_pages(pages, exact_pages)


def assert_same_pages(pages, exact_pages):
    for pool, expected in zip(pages[:2], exact_pages[:2], strict=True):
        assert torch.allclose(pool.double(), expected, rtol=8e-3, atol=1e-4, equal_nan=True)


def forget(pages, lengths, window):
    """What no window reaches may be anything: a host's sliding cache does not hand it over."""
    for slot, length in enumerate(lengths if window else ()):
        old = torch.arange(max(0, length - window + 1), device=pages.table.device)
        for pool in pages[:2]:
            pool[pages.table[slot, old // PAGE].long(), :, old % PAGE] = NAN


@families
@pytest.mark.parametrize("lengths", [[0], [700], [64, 15], [1, 16, 63, 129, 17, 200, 5, 48]], ids=str)
def test_decode(device, family, lengths, window=0, dtype=torch.bfloat16, first_seen=0):
    qkv, weights, pages = make(family, len(lengths), lengths, device, dtype)
    weights = dataclasses.replace(weights, window=window, first_seen=first_seen)
    slots = list(reversed(range(len(lengths))))
    rows = DecodeMetadata(
        *torch.tensor([slots, [lengths[slot] for slot in slots]], device=device, dtype=torch.int32)
    )
    stock = torch.cat(
        [
            as_transformers([x[i : i + 1] for x in qkv], weights, pages, s, lengths[s])
            for i, s in enumerate(slots)
        ]
    )
    forget(pages, lengths, window)
    for pool in pages[:2]:
        pool[pages.table[:, 0].long(), :, :first_seen] = NAN
    exact_pages = in_fp64(pages)
    exact = decode_reference.attention_decode(*in_fp64(qkv), in_fp64(weights), exact_pages, rows)
    check(attention_decode(*qkv, weights, pages, rows), stock, exact, pages, exact_pages)


@pytest.mark.parametrize(
    ("window", "lengths"), [(2, [0, 1, 2, 16, 17]), (17, [15, 16, 17, 18, 32, 33, 95]), (300, [700])], ids=str
)
def test_decode_in_a_window(device, window, lengths):
    test_decode(device, QWEN3, lengths, window)


@pytest.mark.parametrize(
    ("family", "width", "lengths", "window"),
    [
        (QWEN3_5, 8, [700], 0),
        (QWEN3, 4, [0, 62], 0),
        (ODD, 2, [15, 16, 3], 0),
        (SMOLLM2, 8, [1, 30], 5),
        (QWEN3, 4, [45], 20),
        (QWEN3_5, 16, [250], 0),
        (QWEN3_5, 2, [63, 127, 0, 5, 300], 0),
        (ODD, 16, [60], 0),
        (QWEN3, 16, [120], 3),
    ],
    ids=str,
)
def test_verify(device, family, width, lengths, window, dtype=torch.bfloat16, **changes):
    """The last sequence's last row is padding, and holds NaN."""
    qkv, weights, pages = make(family, width * len(lengths), lengths, device, dtype)
    weights = dataclasses.replace(weights, window=window, **changes)
    counts = [width] * (len(lengths) - 1) + [width - 1]
    segments = [
        Segment(slot * width, counts[slot], length, slot, slot) for slot, length in enumerate(lengths)
    ]
    stock = [
        as_transformers(
            [x[s.start : s.start + s.length] for x in qkv], weights, pages, s.read_slot, s.position
        )
        for s in segments
    ]
    forget(pages, lengths, window)
    exact_pages, packed = in_fp64(pages), PrefillMetadata(segments, device)
    exact = prefill_reference.attention_prefill(*in_fp64(qkv), in_fp64(weights), exact_pages, packed)
    for x in qkv:
        x[-1] = NAN
    rows = DecodeMetadata(
        *(
            torch.cat([each, each.new_tensor([last])])
            for each, last in zip(packed.tokens, (-1, 0), strict=False)
        ),
        width,
    )
    out = attention_decode(*qkv, weights, pages, rows)
    check(out[:-1], torch.cat(stock), exact[:-1], pages, exact_pages)
    assert not out[-1].any()


@pytest.mark.parametrize(("lengths", "window"), [([70], 0), ([3, 140], 24)], ids=str)
def test_a_block_whose_rows_all_see_each_other(device, lengths, window):
    test_verify(device, QWEN3, 16, lengths, window, causal=False)


def test_verify_in_fp16(device):
    test_verify(device, QWEN3_5, 4, [200, 15], 0, torch.float16)


def test_verify_with_more_tiles_than_a_warp_looks_up_at_once(device):
    lengths = [1300, *[3] * (jit.gpu_of(device).sms // 2)]
    test_verify(device, (2, 2, 32, 32, False, False), 4, lengths, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 24])
@pytest.mark.parametrize(
    ("width", "lengths"), [(8, [33000]), (16, [900] * 4), (2, [*range(80, 112)])], ids=str
)
def test_verify_at_full_size(heads, width, lengths):
    test_verify(torch.device("cuda", 0), (heads, 4, 256, 64, True, True), width, lengths, 0)


@pytest.mark.parametrize("value", [NAN, torch.inf])
def test_a_value_that_is_not_finite_reaches_no_earlier_row(device, value):
    qkv, weights, pages = make(QWEN3_5, 4, [20], device)
    rows = DecodeMetadata(*torch.tensor([[0] * 4, range(20, 24)], device=device, dtype=torch.int32), 4)
    clean = attention_decode(*qkv, weights, pages, rows)
    qkv[2][2, 7] = value
    out = attention_decode(*qkv, weights, pages, rows)
    assert same_bits(out[:2], clean[:2]) and out[2:].isnan().all()


@families
def test_appending_writes_what_a_step_would(device, family):
    qkv, weights, pages = make(family, 5, [63, 0], device)
    rows = DecodeMetadata(
        *torch.tensor([[0, 0, -1, 1, 1], [63, 64, 9, 0, 1]], device=device, dtype=torch.int32)
    )
    stepped, plain = in_fp64(pages), in_fp64(pages)
    decode_reference.attention_decode(*in_fp64(qkv), in_fp64(weights), stepped, rows)
    decode_reference.attention_append(*in_fp64(qkv[1:]), in_fp64(weights), plain, rows)
    attention_append(*qkv[1:], weights, pages, rows)
    assert_same_pages(pages, stepped)
    assert_same_pages(plain, stepped)


def test_decode_that_passes_over_the_first_token(device):
    test_decode(device, QWEN3_5, [1, 2, 16, 17, 90], first_seen=1)


@families
def test_decode_in_fp16(device, family):
    test_decode(device, family, [700, 15], dtype=torch.float16)


def test_decode_with_more_tiles_a_warp_than_it_looks_up_at_once(device):
    test_decode(device, (2, 2, 32, 32, False, False), [4300, *[3] * (jit.gpu_of(device).sms // 2)])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[33000], [100 + 7 * i for i in range(70)]], ids=["long", "unsplit"])
def test_decode_at_full_size(lengths):
    test_decode(torch.device("cuda", 0), (16, 4, 256, 64, True, True), lengths)


@pytest.mark.parametrize("count", [2, 8, pytest.param(140, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [1, 2])
def test_padding_rows_give_zeros_and_write_nothing(device, count, width):
    qkv, weights, pages = make(QWEN3_5, count, [40], device)
    inputs = torch.tensor([[-1] * count, [77777] * count], device=device, dtype=torch.int32)
    rows = DecodeMetadata(*inputs, width)
    before = [pool.clone() for pool in pages]
    assert not attention_decode(*qkv, weights, pages, rows).any()
    assert all(map(same_bits, pages, before))


@families
def test_prefill(triton_target, family, window=0, shapes=((1, 0), (70, 0), (9, 60), (66, 67)), room=None):
    """A shape is a segment's length and position. The last segment is a branch."""
    (device, dtype), (lengths, positions) = triton_target, zip(*shapes, strict=True)
    segments = [
        Segment(sum(lengths[:slot]), *shape, slot, slot if slot < len(shapes) - 1 else -1)
        for slot, shape in enumerate(shapes)
    ]
    qkv, weights, pages = make(family, room.tokens if room else sum(lengths), positions, device, dtype)
    weights = dataclasses.replace(weights, window=window)
    stock = [
        as_transformers(
            [x[s.start : s.start + s.length] for x in qkv], weights, pages, s.read_slot, s.position
        )
        for s in segments
    ]
    forget(pages, positions, window)
    packed, exact_pages = PrefillMetadata(segments, device, room), in_fp64(pages)
    exact = prefill_reference.attention_prefill(*in_fp64(qkv), in_fp64(weights), exact_pages, packed)
    out = attention_prefill(*qkv, weights, pages, packed)
    check(out[: packed.length], torch.cat(stock), exact[: packed.length], pages, exact_pages)
    assert not out[packed.length :].any()


@pytest.mark.parametrize("window", [2, 4, 61, 70])
def test_prefill_in_a_window(triton_target, window):
    test_prefill(triton_target, SMOLLM2, window)


@pytest.fixture
def long_target(device, monkeypatch):
    """As `triton_target`, where every pass counts as long. The test must reach that kernel."""
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    if not jit.gpu_of(device).tma:
        pytest.skip("needs a Hopper GPU")
    stems, launch = [], jit.launch
    monkeypatch.setattr(attention_long, "_TOKENS", 1)
    monkeypatch.setattr(
        jit, "launch", lambda *args, **more: stems.append(args[0].stem) or launch(*args, **more)
    )
    yield device, torch.float16 if device.type == "cpu" else torch.bfloat16
    assert {*stems} == {"attention_prefill"}


@pytest.mark.parametrize("family", [QWEN3_5, QWEN3, (12, 2, 64, 64, None, False)], ids=str)
def test_a_long_pass(long_target, family):
    test_prefill(long_target, family)


def test_a_padded_long_pass_in_fp16_with_more_tiles_than_stages(long_target):
    target, shapes = (long_target[0], torch.float16), ((130, 448), (64, 64), (3, 511))
    test_prefill(target, (8, 1, 64, 32, True, True), shapes=shapes, room=PrefillSize(256, 4))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_short_pass_after_a_long_context(tokens, launches):
    target = torch.device("cuda", 0), torch.bfloat16
    test_prefill(target, QWEN3_5, shapes=((tokens, 2100), (5, 0), (9, 64)))
    assert bool(launches["attention_prefill"]) == jit.gpu_of(target[0]).tma


@pytest.mark.gpu
@pytest.mark.parametrize("family", [(16, 4, 256, 64, True, True), (32, 8, 128, 128, False, False)], ids=str)
def test_a_long_pass_at_full_size(family):
    test_prefill(
        (torch.device("cuda", 0), torch.bfloat16), family, shapes=((3000, 4101), (1000, 0), (96, 128))
    )


def test_in_a_long_pass_a_value_that_is_not_finite_reaches_no_other_sequence(long_target):
    (device, dtype), segments = long_target, [Segment(0, 5, 0, 0, 0), Segment(5, 9, 0, 1, 1)]
    (qkv, weights, pages), packed = (
        make(QWEN3_5, 14, [0, 0], device, dtype),
        PrefillMetadata(segments, device),
    )
    before = attention_prefill(*qkv, weights, pages, packed)
    for each in qkv:
        each[5:] = NAN
    assert same_bits(attention_prefill(*qkv, weights, pages, packed)[:5], before[:5])


def test_prefill_padding_gives_zeros_and_changes_nothing(triton_target):
    device, dtype = triton_target
    (qkv, weights, pages), packed = (
        make(QWEN3_5, 32, [0], device, dtype),
        PrefillMetadata([Segment(0, 5, 0, 0, 0)], device),
    )
    out, before = (
        attention_prefill(*(x[:5] for x in qkv), weights, pages, packed),
        [pool.clone() for pool in pages],
    )
    padded = attention_prefill(*qkv, weights, pages, PrefillMetadata(packed.all, device, PrefillSize(32, 4)))
    assert same_bits(padded[:5], out) and not padded[5:].any() and all(map(same_bits, pages, before))
