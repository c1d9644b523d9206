"""The drafts themselves, against transformers' layers and the dflash package.

A drafter that is wired wrongly still gives the right text, so only these tests would show it.
"""

import pytest
import torch

import specialized_decode as sd
from specialized_decode.engine import verifying
from specialized_decode.engine.round_runner import Pace, RoundRunner
from specialized_decode.engine.rounds import DraftedStep, Limits
from specialized_decode.speculative.lm_head import in_int4

from ..drafters import Block, Head
from ..loading.checkpoints import PLAIN, SIZES, config_in, dequantized, quantize, tensors_in, write
from ..models import make_model, random_tokens
from ..tensors import error

SLIDING = {"use_sliding_window": True, "sliding_window": 18, "max_window_layers": 1}


def assert_drafts_as(oracle, exact, model, depth, lengths=(70,)):
    """Each sequence takes another count in each round, and now and then a plain step comes between."""
    runner, same, texts = model.generate.runners.own, [], [*map(random_tokens, lengths)]
    with runner.session():
        (rounds := RoundRunner(runner)).prepare(len(texts), Pace.QUEUED, depth, always=True)
        slots = runner.cache.open(len(texts))
        for part in (slice(0, 1), slice(1, -1)):
            runner.prefill(slots, [text[part] for text in texts])
        for turn in range(depth + 1):
            runner.cache.reserve(dict.fromkeys(slots, depth + 2))
            step = rounds.step(DraftedStep, len(texts), depth, sampling=False)
            step.load_sequences(slots, [text[-1] for text in texts], [Limits(999, depth)] * len(texts))
            verifying.run(runner, step, slots, [depth + 1] * len(texts))
            counts = [1 + (turn + row) % (depth + 1) for row in range(len(texts))]
            for text, ours, count in zip(texts, step.drafts.T.tolist(), counts, strict=False):
                same += map(int.__eq__, ours, oracle.drafts(exact, text, ours))
                text += [*ours[: count - 1], *random_tokens(1)]
            verifying.accept(runner, slots, counts)
            if turn % 3 == 1:
                runner.step(slots, [text[-1] for text in texts])
                texts = [text + random_tokens(1) for text in texts]
    # Random logits lie close together, so 16 bits and an INT4 head part some. Chance would give 0.002.
    assert sum(same) / len(same) >= (0.5 if runner.on_gpu else 1)


@pytest.mark.parametrize(
    ("kind", "fused", "depth"),
    [("hybrid", False, 7), ("experts", False, 3), ("experts", True, 2), ("next", False, 3)],
)
def test_an_mtp_heads_drafts_are_those_of_transformers_layers(place, kind, fused, depth, tmp_path):
    head = Head(kind)
    model = sd.accelerate(head.attach(make_model(kind, **place), tmp_path, fused=fused), draft="mtp")
    assert_drafts_as(head, make_model(kind), model, depth, (3, 64, 40))


@pytest.mark.parametrize("kind", ["hybrid", "experts"])
def test_a_quantized_head_is_read_from_its_checkpoint(place, kind, tmp_path, launches):
    head, source = Head(kind, **SIZES), tmp_path / "plain"
    make_model(kind, dtype=torch.bfloat16, **SIZES).save_pretrained(source)
    tensors = {name: each.bfloat16() for name, each in head.tensors().items()}
    write(source, tensors_in(source) | tensors, config_in(source))
    folder = quantize(source, tmp_path / "fp8", "fp8 by block", plain=(*PLAIN, "fc"))
    # The head, as compressed-tensors dequantizes it, in the place of a model's only layer.
    stored, config = tensors_in(folder), config_in(folder) | {"num_hidden_layers": 1}
    own = {name.replace("mtp.", "model."): each for name, each in stored.items() if name.startswith("mtp.")}
    ends = {name: stored[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    alone = write(tmp_path / "head", own | ends, config | {"layer_types": ["full_attention"]})
    head.bfloat16().float().layers = dequantized(alone).model.layers
    model = sd.load(folder, draft="mtp", **place)
    assert model.generate.runners.own.drafter._layer.mixer_in.projection.shape.quantized
    assert_drafts_as(head, dequantized(folder), model, 3)
    assert bool(launches["mtp_input"]) == (place["device"] == "cuda")


@pytest.mark.parametrize(
    ("kind", "options", "depth"),
    [
        ("hybrid", {}, 15),
        ("qwen3", {"own": {"input_embedding_scale": 3.0}}, 5),
        ("hybrid", SLIDING, 7),
        ("hybrid", {"second": True}, 7),
        ("hybrid", SLIDING | {"second": True, "is_causal": False}, 15),
        ("llama", {"second": True, "own": {"output_multiplier": 3.0, "final_logit_softcapping": 4.0}}, 3),
    ],
    ids=str,
)
def test_dflashs_drafts_are_those_of_its_package(place, kind, options, depth, tmp_path):
    block = Block(exact := make_model(kind), **options)
    model = sd.accelerate(make_model(kind, **place), draft=block.save(tmp_path))
    assert_drafts_as(block, exact, model, depth, (60, 3))


def test_the_int4_head_treats_every_row_alike():
    weight = torch.randn(5000, 1024) * torch.logspace(-3, 1, 5000)[:, None]
    weight[7], before = 0, weight.clone()
    values = in_int4(weight).dequantize()
    assert not values[7].any() and torch.equal(weight[8:], before[8:])
    assert ((values - weight).norm(dim=1) <= 0.13 * weight.norm(dim=1)).all() and error(values, weight) < 0.11
