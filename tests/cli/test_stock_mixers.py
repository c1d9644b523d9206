import pytest
import torch

import specialized_decode as sd
from specialized_decode.operands import DecodeMetadata
from specialized_decode.tools.stock_mixers import stock_mixer

from ..models import make_model, random_tokens
from ..tensors import error


@pytest.mark.parametrize(("kind", "index"), [("hybrid", 0), ("hybrid", 1), ("llama", 0)])
@torch.no_grad()
def test_the_baseline_computes_the_same_mixer(kind, index):
    decoder = sd.Decoder(make_model(kind), max_sequences=2)
    decoder.prefill([decoder.open(), decoder.open()], [random_tokens(69), random_tokens(69)])
    layer, state = decoder._engine.model.layers[index], decoder._engine.sequences.states()[index]
    inputs = layer.mixer_in(torch.randn(2, 120), {})
    stock = stock_mixer(layer.mixer, state, 70)(*inputs)
    assert (
        error(stock, layer.mix(inputs, state, DecodeMetadata(torch.tensor([0, 1]), torch.tensor([69, 69]))))
        < 1e-4
    )
