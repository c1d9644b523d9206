"""A checkpoint folder against its config."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import specialized_decode as sd

from ..models import make_model
from .configs import SMALL, build


@pytest.fixture
def sharded(tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="600KB")
    return tmp_path


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize("family", [*SMALL, "multimodal"])
def test_what_transformers_saves_matches_its_config_and_no_other(tmp_path, family):
    (make_model(family) if family == "multimodal" else build(SMALL[family], "cpu")).save_pretrained(tmp_path)
    assert sd.roofline(tmp_path).to_dict() == sd.roofline(tmp_path / "config.json").to_dict()
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[next(name for name in tensors if ".layers.1." in name and "norm" in name)]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(sd.InputError, match="parameters in layer 1, and the config gives"):
        sd.roofline(tmp_path)


@pytest.mark.parametrize(
    ("family", "unread", "read"),
    [
        ("deepseek_v3", "layers.4.eh_proj", "layers.5.eh_proj"),
        ("gemma4_text", "layers.3.self_attn.k_proj", "layers.1.self_attn.v_proj"),
    ],
)
def test_a_draft_layer_and_a_borrowing_layers_keys_are_left_out(tmp_path, family, unread, read):
    def add(name):
        tensors = load_file(tmp_path / "model.safetensors")
        save_file(tensors | {f"model.{name}.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")

    build(SMALL[family], "cpu").save_pretrained(tmp_path)
    add(unread)
    assert sd.roofline(tmp_path).to_dict() == sd.roofline(tmp_path / "config.json").to_dict()
    add(read)
    with pytest.raises(sd.InputError, match=f"in layer {read[7]}"):
        sd.roofline(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_stray_file_is_not_counted_and_a_missing_shard_is_named(sharded, indexed):
    shards = sorted(sharded.glob("*.safetensors"))
    if not indexed:
        (sharded / "model.safetensors.index.json").unlink()
    save_file(
        {name: value for shard in shards for name, value in load_file(shard).items()},
        sharded / "consolidated.safetensors",
    )
    result = sd.roofline(sharded).to_dict()
    assert result["total"]["parameters"] + result["embedding_parameters"] == make_model().num_parameters()
    shards[1].unlink()
    with pytest.raises(sd.InputError, match=f"{shards[1].name} is missing"):
        sd.roofline(sharded)


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [("model-00001*", 0), ("model-00001*", 100), ("model-00001*", -1), ("*.index.json", 50)],
)
def test_a_cut_file_is_named(sharded, pattern, kept):
    path = next(sharded.glob(pattern))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(sd.InputError, match=rf"{path.name} is not (a )?whole"):
        sd.roofline(sharded)


def test_a_tied_head_that_was_saved_twice_counts_once(sharded):
    edit_config(sharded, tie_word_embeddings=True)
    assert sd.roofline(sharded).to_dict()["embedding_parameters"] == 0


def test_quantized_weights_are_checked_by_their_bytes(tmp_path):
    make_model("llama", dtype=torch.bfloat16).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(sd.InputError, match="bytes in layer 0"):
        sd.roofline(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= {
            name: tensors[name].to(torch.float8_e4m3fn),
            f"{name}_scale_inv": tensors[name][::8, ::8].float().contiguous(),
        }
    save_file(tensors, tmp_path / "model.safetensors")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if "embed_tokens" not in name)
    assert sd.roofline(tmp_path, context=0).to_dict()["total"]["read_bytes"] == stored
    wide = {name: each.float() for name, each in tensors.items() if each.dtype == torch.bfloat16}
    save_file(tensors | wide, tmp_path / "model.safetensors")  # a loader casts them back
    assert sd.roofline(tmp_path, context=0).to_dict()["total"]["read_bytes"] == stored


def test_experts_that_bitsandbytes_quantized_one_by_one_count_so(tmp_path):
    make_model("qwen3_moe", dtype=torch.bfloat16).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= {
            name: tensors[name].to(torch.int8),
            name.replace(".weight", ".SCB"): torch.ones(len(tensors[name])),
        }
    save_file(tensors, tmp_path / "model.safetensors")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if "embed_tokens" not in name)
    assert sd.roofline(tmp_path, batch=1000, context=0).to_dict()["total"]["read_bytes"] == stored
