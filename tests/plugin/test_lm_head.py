"""The graphs that stand in for vLLM's LM head, in the emulator and on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from specialized_decode.errors import UnsupportedError
from specialized_decode.integrations.vllm import lm_head
from specialized_decode.kernels import projection as kernels
from specialized_decode.tactics import Skinny, Stock

from .. import graphs
from ..tensors import error, random, same_bits

TACTICS = {1: Skinny(16, 4, 2), 2: Stock(), 4: Skinny(16, 4, 2), 32: Skinny(16, 4, 2)}


class UnquantizedEmbeddingMethod:
    def apply(self, layer, x, bias=None):
        return F.linear(x, layer.weight, bias)


@pytest.fixture
def head(device, monkeypatch):
    monkeypatch.setattr(graphs, "KERNELS", [*graphs.KERNELS, (kernels, "project")])
    host = nn.ModuleDict(
        {"lm_head": nn.Linear(128, 192, False, device, torch.bfloat16).requires_grad_(False)}
    )
    host.lm_head.quant_method = UnquantizedEmbeddingMethod()
    with pytest.raises(UnsupportedError, match="size"):
        lm_head.head_of(host, host.lm_head.weight[:64])
    return lm_head.head_of(host, host.lm_head.weight)


def test_small_counts_are_replayed_and_all_else_is_the_heads_own(head, device):
    ours, inputs = lm_head.HeadGraphs(head, TACTICS), [random(n, 128, device=device) for n in (4, 1, 4)]
    outputs = [ours(head, x) for x in inputs]
    assert ours.replays == 3
    assert all(error(out, F.linear(x, head.weight)) < 0.01 for x, out in zip(inputs, outputs, strict=True))
    for count, bias in ((2, None), (3, None), (32, None), (4, random(192, device=device))):
        x = random(count, 128, device=device)
        assert same_bits(ours(head, x, bias), F.linear(x, head.weight, bias))
    head.weight.data = -head.weight.data
    assert same_bits(ours(head, inputs[0]), F.linear(inputs[0], head.weight)) and ours.replays == 3


def test_a_tactic_that_disagrees_with_torch_is_not_taken(head, device, monkeypatch):
    monkeypatch.setattr(lm_head, "project", lambda x, *_: [1.05 * F.linear(x, head.weight)])
    ours = lm_head.HeadGraphs(head, TACTICS)
    ours(head, random(4, 128, device=device))
    assert not ours.replays
