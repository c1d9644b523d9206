"""A mixer's blocks spread over the SMs, whatever the projection before it leaves of them."""

import pytest
import torch

from specialized_decode import jit
from specialized_decode.cache.manager import CacheManager
from specialized_decode.kernels import attention_decode
from specialized_decode.models.binding import bind
from specialized_decode.operands import DecodeMetadata
from specialized_decode.ops import mixers
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import MixedWide, SplitK
from specialized_decode.tools.loading import load_config, random_model
from specialized_decode.tools.random_weights import quantize_outline

from ..gpus import H100


@pytest.mark.parametrize(("kind", "late"), [(MixedWide, True), (SplitK, False)])
def test_a_mixer_that_starts_late_has_one_block_on_each_sm_or_two(kind, late, monkeypatch):
    launched, tokens = {}, 32

    def launch(kernel, params, grid, device, footprint=0):
        launched[kernel.stem] = torch.Size(grid).numel(), H100.shared_per_sm // max(footprint, 1)

    def mix(inputs, weights, state, rows):
        if len(inputs) == 3:
            return attention_decode.attention_decode(*inputs, weights, state, rows)
        return mixers._gdn(inputs, weights, state, rows, True)

    monkeypatch.setattr("specialized_decode.ops.eligibility.check_device", lambda device: None)
    monkeypatch.setattr("specialized_decode.models.model.mix", mix)
    monkeypatch.setattr(jit, "gpu_of", lambda device: H100)
    monkeypatch.setattr(jit, "tensor_map", lambda *_: bytes(128))
    monkeypatch.setattr(jit, "launch", launch)
    host = random_model(load_config("qwen3.5-0.8b"), torch.device("meta"))
    quantize_outline(host, "int4")
    model = bind(host).shortened(4)
    tactics = {
        shape: next(each for each in candidates(shape, tokens, H100) if type(each) is kind)
        for shape in (site.projection.shape for layer in model.layers for site in layer.linears())
    }
    model.run_layers(
        model.embedding.new_empty(tokens, model.spec.hidden),
        CacheManager(model.spec, model.embedding).states()[:4],
        DecodeMetadata(*torch.empty(2, tokens, dtype=torch.int32, device="meta")),
        tactics,
    )
    assert launched["gdn_batch"] == ((1 + late) * H100.sms, 2)
    assert launched["attention_decode"] == (128, 2 - late)
