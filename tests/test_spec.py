"""The one description of a layer's projections, against transformers' own modules."""

import pytest

from specialized_decode.cost.fields import Fields
from specialized_decode.errors import InputError
from specialized_decode.models.families import family_of
from specialized_decode.spec import AttentionSpec, GdnSpec, MlpSpec, TensorParallel

from .models import make_model


def described(spec, hidden):
    projections = spec.projections(hidden)
    return {name: (rows, each.inputs) for each in projections for name, rows in each.outputs.items()}


def held(module):
    return {name: tuple(child.weight.shape) for name, child in module.named_children() if "proj" in name}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "hybrid", "next"])
def test_a_config_gives_the_linear_modules_that_transformers_builds(kind):
    model = make_model(kind)
    family, size = family_of(model), Fields(model.config.to_dict()).size
    hidden = size("hidden_size")
    for layer in model.model.layers:
        if hasattr(layer, "linear_attn"):
            mixer, spec = layer.linear_attn, GdnSpec.from_config(size, interleaved=family.interleaved_gdn)
        else:
            mixer, spec = layer.self_attn, AttentionSpec.from_config(size, gated=family.attention_gate)
        assert described(spec, hidden) == held(mixer)
        if not hasattr(layer.mlp, "experts"):
            assert described(MlpSpec(size("intermediate_size")), hidden) == held(layer.mlp)


def test_key_value_heads_are_divided_until_they_must_be_copied():
    shards = [AttentionSpec(24, 4, 128).shard(TensorParallel(ranks)) for ranks in (2, 4, 8)]
    assert [(each.heads, each.kv_heads) for each in shards] == [(12, 2), (6, 1), (3, 1)]
    with pytest.raises(InputError, match="tp=6 does not divide the 4 key-value heads"):
        AttentionSpec(24, 4, 128).shard(TensorParallel(6))
