"""The counts against transformers' own models."""

import collections
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForImageTextToText

import specialized_decode as sd
from specialized_decode.cost.families import FAMILIES

from .configs import PUBLISHED, SMALL, build

# Gemma 4's layers hold the parts of a component side by side, so it has a test of its own.
_BY_MODULE = [family for family in FAMILIES if family != "gemma4_text"]


def _component(module):
    name = type(module).__name__
    patterns = {
        "linear_attention": "DeltaNet|DeltaAttention",
        "mamba": "Mixer",
        "attention": "Attention",
        "experts": "Mo[eE]|OssMLP",
        "mlp": "MLP",
    }
    return next(
        (component for component, pattern in patterns.items() if re.search(f"({pattern})(Block)?$", name)),
        None,
    )


@pytest.mark.parametrize(
    "fields",
    [*PUBLISHED.values(), {"model_type": "falcon_h1"}, *map(SMALL.get, _BY_MODULE)],
    ids=[*PUBLISHED, "falcon-h1", *_BY_MODULE],
)
def test_parameters_are_those_of_the_meta_model(fields):
    model, result = build(fields), sd.roofline(fields).to_dict()
    assert result["total"]["parameters"] + result["embedding_parameters"] == model.num_parameters()
    hidden, modules = model.config.hidden_size, collections.defaultdict(list, lm_head=[model.lm_head])
    for layer in model.model.layers:
        for module in filter(_component, layer.children()):
            modules[_component(module)].append(module)
    assert modules.keys() == result["components"].keys()
    for name, cost in result["components"].items():
        norms = cost["parameters"] - sum(
            weight.numel() for module in modules[name] for weight in module.parameters()
        )
        assert cost["layers"] == len(modules[name]) and norms / hidden / cost["layers"] in (0, 1, 2)


@pytest.mark.parametrize("changes", [{}, {"hidden_size_per_layer_input": 0, "enable_moe_block": False}])
def test_gemma_4s_parameters_are_those_of_the_meta_model(changes):
    patterns = {
        "per_layer_input": "per_layer_(input|model|projection)",
        "experts": r"experts|router|layernorm_\d",
        "attention": "self_attn|input_layernorm|attention_layernorm",
        "mlp": "mlp|feedforward",
        "tables": "embed_tokens_per_layer",
        "lm_head": "",
    }
    expected, fields = collections.Counter(), SMALL["gemma4_text"] | changes
    for name, weight in build(fields).named_parameters():
        expected[next(key for key, pattern in patterns.items() if re.search(pattern, name))] += weight.numel()
    result = sd.roofline(fields).to_dict()
    assert result["embedding_parameters"] == expected.pop("tables", 0)
    assert {name: cost["parameters"] for name, cost in result["components"].items()} == expected
    assert {cost["layers"] for name, cost in result["components"].items() if name != "lm_head"} == {4}


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_linear", "gemma4_text"])
def test_two_ranks_each_hold_half_of_a_weight_or_the_whole(family):
    copied = r"norm|_a_proj|\.gate\.|router|o_proj\.bias|layers\.\d\.per_layer"
    fields = SMALL[family] | {"num_global_key_value_heads": 2}
    weights = build(fields).named_parameters()
    expected = sum(each.numel() // (1 if re.search(copied, name) else 2) for name, each in weights)
    result = sd.roofline(fields, tp=2).to_dict()
    assert result["total"]["parameters"] + result["embedding_parameters"] == expected


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_unified", "kimi_k25"])
def test_a_multimodal_models_text_parameters_are_counted(family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    own = (each for name, each in model.named_parameters() if re.search("language_model|lm_head", name))
    result = sd.roofline(config).to_dict()
    assert result["total"]["parameters"] + result["embedding_parameters"] == sum(map(torch.numel, own))


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", "jamba", "nemotron_h", "falcon_h1", "deepseek_v3", "kimi_linear", "gemma4_text"],
)
def test_state_and_keys_are_the_size_of_transformers_cache(family):
    with torch.no_grad():
        layers = build(SMALL[family], "cpu")(
            torch.ones(1, 5, dtype=torch.long), use_cache=True
        ).past_key_values.layers

    def held(name):
        values = [getattr(layer, name, None) for layer in layers]
        values = [
            each for value in values for each in (value.values() if isinstance(value, dict) else [value])
        ]
        return [value for value in values if value is not None]

    kv, state = (
        sum(tensor.numel() for tensor in tensors)
        for tensors in (held("keys") + held("values"), held("recurrent_states"))
    )
    conv = sum(
        tensor[..., 1:].numel() for tensor in held("conv_states")
    )  # transformers keeps a column that it never reads
    result = sd.roofline(SMALL[family], context=0, prefill=5).to_dict()
    assert (5 * result["kv_bytes_per_token"], result["state_bytes_per_sequence"]) == (2 * kv, 4 * state)
    assert result["total"]["write_bytes"] == 2 * kv + 4 * state + 2 * conv


@pytest.mark.parametrize(
    ("family", "context"),
    [
        *((each, 20) for each in ("llama", "gemma3_text", "gemma4_text", "mixtral", "qwen3_moe")),
        ("deepseek_v3", 0),
    ],
)
def test_decode_flops_are_those_that_torch_counts(family, context):
    """transformers always expands a latent cache, which is the cheaper way only without a context."""
    model = build(SMALL[family], "cpu", attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        cache = (
            model(torch.ones(3, 20, dtype=torch.long), use_cache=True).past_key_values if context else None
        )
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(3, 1, dtype=torch.long), past_key_values=cache)
    rotary = sum(
        sum(counts.values())
        for name, counts in counter.get_flop_counts().items()
        if name.endswith("rotary_emb")
    )
    flops = sd.roofline(SMALL[family], 3, context).to_dict()["total"]["flops"]
    assert flops == counter.get_total_flops() - rotary


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "deepseek_v32"}, "layers of deepseek_v32"),
        (SMALL["kimi_linear"] | {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (SMALL["gemma4_text"] | {"num_kv_shared_layers": 4}, "4 cannot share"),
        ({"model_type": "minimax"}, "linear_attention layers of minimax"),
        (
            {"model_type": "newer", "text_config": {"layer_types": ["full_attention", "rwkv"]}},
            "the rwkv layers of newer",
        ),
        ({"model_type": "gpt2"}, "layers of gpt2: the known families are deepseek_v2"),
        (SMALL["llama"] | {"full_attention_interval": 2}, "layer 0, which is linear_attention"),
        (
            SMALL["qwen3"] | {"layer_types": ["full_attention", "chunked_attention"] * 2},
            "layer 1, which is chunked_attention",
        ),
        (SMALL["qwen3"] | {"layer_types": ["sliding_attention"] * 4}, "no sliding_window"),
        (SMALL["mixtral"] | {"num_experts_per_tok": 6}, "6 of 5 experts"),
        (SMALL["llama"] | {"text_config": {"hidden_size": 8}}, "nested text config"),
        (SMALL["qwen3_5_moe_text"] | {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        (SMALL["llama"] | {"intermediate_size": -1}, "intermediate_size must be an integer"),
        (SMALL["llama"] | {"hidden_size": "wide"}, "hidden_size.*wide"),
        (SMALL["llama"] | {"num_hidden_layers": 10**6}, "num_hidden_layers"),
    ],
)
def test_what_cannot_be_counted_is_named(fields, message):
    with pytest.raises(sd.InputError, match=message):
        sd.roofline(fields)
