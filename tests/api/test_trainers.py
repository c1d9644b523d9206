"""Calls that trainers and other wrappers make take our step."""

import functools
import itertools
import warnings

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState

import specialized_decode as sd

from ..models import make_model, word_tokenizer
from .calls import Pair, assert_same_cache, batch_of, cache_of, last_call
from .test_called import with_lora

pytestmark = pytest.mark.filterwarnings(
    "error:generate stays stock", "error:the decode step runs", "ignore:the step calls"
)


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_ours(model, path="planned"):
    assert last_call(model)["path"] == (path if model.device.type == "cuda" else "references")


def prepared(model):
    return accelerate.Accelerator(mixed_precision="bf16", cpu=model.device.type == "cpu").prepare(model)


@pytest.mark.parametrize(
    ("kind", "way"),
    [*itertools.product(["hybrid", "qwen3", "gemma"], ["full", "lora"]), ("hybrid", "FP32 head")],
)
def test_every_rollout_of_grpo_takes_our_step(place, kind, way, tmp_path, graph_counts):
    import datasets
    import trl

    def checked(**options):
        """The weights have moved since the last rollout, so stale ones would show."""
        output = generate(**options)
        captures.append(graph_counts["captures"])
        greedy = options | {
            "do_sample": False,
            "max_new_tokens": 4,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        ours = generate(**greedy)
        width, mask = options["input_ids"].shape[1], F.pad(options["attention_mask"], (0, 4), value=1)
        theirs = model(
            ours.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0)
        ).logits[:, width - 1 : -1]
        errors.append(float((torch.stack(ours.logits, 1) - theirs).norm() / theirs.norm()))
        return output

    model, tokenizer = sd.accelerate(make_model(kind, place["device"], torch.bfloat16)), word_tokenizer()
    tokenizer.pad_token, tokenizer.eos_token = "w0.", "w1."
    arguments = trl.GRPOConfig(
        output_dir=tmp_path,
        bf16=True,
        use_cpu=place["device"] == "cpu",
        gradient_checkpointing=True,
        cast_lm_head_to_fp32=way == "FP32 head",
        max_steps=4,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        report_to="none",
        save_strategy="no",
    )
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(len(each)) for each in completions],
        arguments,
        datasets.Dataset.from_dict({"prompt": ["w5. w6. w7.", "w9."] * 8}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        if way == "lora"
        else None,
    )
    generate, errors, captures = model.generate, [], []
    before = [parameter.clone() for parameter in model.parameters()]
    vars(model)["generate"] = checked
    trainer.train()
    vars(model)["generate"] = generate
    paths = [call["path"] for call in sd.report(model).to_dict()["calls"]]
    ours = "references" if place["device"] == "cpu" else "routed" if kind == "gemma" else "planned"
    assert paths == [ours] * 8 and max(errors) < 0.1 and not all(map(torch.equal, before, model.parameters()))
    # Our own step gives its memory back, and so is captured in each of the two calls between two counts.
    assert captures[-1] - captures[-2] <= (0 if kind == "gemma" else 2) < captures[-1]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_accelerates_mixed_precision_is_seen_through(place, kind, lora):
    """The adapters are in FP32, and so is a head that only autocast lets run."""

    def change(model):
        if lora:
            model = with_lora(model, ["q_proj", "down_proj"]).get_base_model()
            model.lm_head = torch.nn.Linear(120, 499, bias=False, device=model.device)
        return prepared(model)

    pair = Pair(place | {"dtype": torch.bfloat16}, kind, change)
    pair.tolerance = 0.3
    pair.check(**batch_of(7, 3, device=pair.device), max_new_tokens=8)
    assert_ours(pair.ours, "routed" if kind == "gemma" else "planned")


def test_fp32_weights_of_another_family_under_mixed_precision_stay_stock():
    with pytest.raises(sd.SlowPathWarning, match="bfloat16 autocast; load the model in that dtype"):
        sd.accelerate(prepared(make_model("gemma")))


def test_an_unknown_wrapper_under_a_known_one_stays_stock():
    model = make_model("llama", dtype=torch.bfloat16)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    with pytest.raises(
        sd.SlowPathWarning, match=r"forward has been replaced by .*lambda.* of test_trainers.py; take that"
    ):
        sd.accelerate(prepared(model))


def test_gradient_checkpointing_is_not_counted_as_a_hook(place):
    pair = Pair(place)
    pair.ours.gradient_checkpointing_enable()
    pair.ours.enable_input_require_grads()
    pair.check(**batch_of(6, 3, device=pair.device), max_new_tokens=5)
    assert_ours(pair.ours)
    assert not vars(pair.ours)["generate"].runners.own.model.calls


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_checkpointing_in_training_mode_gives_what_this_release_gives(kind):
    """Older ones drop the cache, and so generate nonsense."""
    model, inputs = make_model(kind, tie_word_embeddings=False), batch_of(6) | {"max_new_tokens": 6}
    sound = model.generate(**inputs)
    model.train().gradient_checkpointing_enable()
    expected = model.generate(**inputs)
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(sd.accelerate(model).generate(**inputs), expected)
    assert (last_call(model)["path"] == "references") == torch.equal(expected, sound)


@pytest.mark.parametrize("options", [{"cache_implementation": "dynamic"}, {"logits_to_keep": 1}], ids=str)
def test_defaults_that_are_spelled_out(place, options):
    pair = Pair(place)
    pair.check(**batch_of(6, 3, device=pair.device), max_new_tokens=5, **options)
    assert_ours(pair.ours)


@pytest.mark.parametrize("with_cache", [False, True], ids=["afresh", "cached"])
@pytest.mark.parametrize("kind", ["llama", "hybrid", "gemma2"])
def test_later_turns_of_a_padded_batch(place, kind, with_cache):
    """Each turn is padded on its left, which leaves gaps in the mask."""
    pair = Pair(place, kind)
    inputs, caches = batch_of(8, 3, device=pair.device), [{}, {}]
    for _ in range(3):
        options = inputs | {"max_new_tokens": 5, "return_dict_in_generate": True}
        ours = pair.ours.generate(**options, **caches[0])
        theirs = pair.replay(ours.sequences, **options, **caches[1])
        assert_ours(pair.ours, "routed" if kind == "gemma2" else "planned")
        assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)
        caches = [{"past_key_values": cache_of(each)} if with_cache else {} for each in (ours, theirs)]
        turn, mask = batch_of(2, 6, device=pair.device), F.pad(inputs["attention_mask"], (0, 5), value=1)
        inputs = {
            "input_ids": torch.cat([ours.sequences, turn["input_ids"]], 1),
            "attention_mask": torch.cat([mask, turn["attention_mask"]], 1),
        }


@pytest.mark.parametrize("kind", ["llama", "hybrid", "gemma"])
def test_a_cache_is_handed_back_in_inference_mode(place, kind):
    pair = Pair(place, kind)
    with torch.inference_mode():
        options = batch_of(6, device=pair.device) | {"max_new_tokens": 4, "return_dict_in_generate": True}
        ours = pair.ours.generate(**options)
        theirs = pair.replay(ours.sequences, **options)
        assert_same_cache(cache_of(ours), cache_of(theirs), options["attention_mask"], pair.tolerance)
    assert_ours(pair.ours, "routed" if kind == "gemma" else "planned")


def test_gaps_that_a_sliding_window_would_count_stay_stock():
    inputs = batch_of(12) | {"attention_mask": torch.tensor([[1] * 8 + [0, 0, 1, 1]])}
    with pytest.raises(sd.SlowPathWarning, match="gaps"):
        sd.accelerate(make_model("mistral")).generate(**inputs, max_new_tokens=3)


def compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


@pytest.mark.parametrize("wrap", [torch.compile, compiled_forward, lambda model: model.compile() or model])
def test_a_compiled_model_is_accelerated(place, wrap):
    pair = Pair(place)
    pair.ours = wrap(sd.restore(pair.ours))
    assert sd.accelerate(pair.ours) is pair.ours
    pair.check(**batch_of(6, device=pair.device), max_new_tokens=5)
    assert_ours(pair.ours)
    assert sd.score(pair.ours, [1, 2], [[3]], [4]).shape == (1, 1) and sd.Decoder(pair.ours).open() == 0
    assert "not accelerated" in str(sd.report(sd.restore(pair.ours)))


def test_a_pipeline_is_accelerated(place):
    pipeline = transformers.pipeline(
        "text-generation", make_model(**place), tokenizer=word_tokenizer(), device=place["device"]
    )
    options = {"do_sample": False, "max_new_tokens": 1 if place["device"] == "cuda" else 6}
    expected = pipeline("w5. w6. w7.", **options)
    assert sd.accelerate(pipeline) is pipeline and pipeline("w5. w6. w7.", **options) == expected
    assert_ours(pipeline.model)
    assert sd.report(pipeline).to_dict()["calls"] and "not accelerated" in str(
        sd.report(sd.restore(pipeline))
    )
