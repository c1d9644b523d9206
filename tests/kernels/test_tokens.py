import pytest
import torch

from specialized_decode.kernels.tokens import advance_greedy, embed, partial_argmax
from specialized_decode.operands import CANDIDATES

from ..tensors import NAN, random, same_bits


def test_embed(device):
    table, tokens = (
        random(50, 2568, device=device),
        torch.tensor([49, 0, 7], device=device, dtype=torch.int32),
    )
    assert same_bits(embed(tokens, table), table[tokens])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("vocabulary", [77, 9001, 70000])
def test_greedy_choice_is_torchs_argmax_and_feeds_the_next_step(device, vocabulary, dtype):
    logits = random(6, vocabulary, device=device, dtype=dtype)
    logits[1, [70, 5, -1]] = 9
    logits[2, -1] = 9
    logits[3] = -torch.inf
    logits[4, 3], logits[4, 60] = torch.inf, NAN
    logits[5] = -logits[5].abs() - 1
    logits[5, 9], logits[5, 20] = -0.0, 0.0
    tokens, positions = (
        torch.zeros(6, device=device, dtype=torch.int32),
        torch.arange(6, device=device, dtype=torch.int32),
    )
    output_ring = torch.full((4, 6), -1, dtype=torch.int32, pin_memory=logits.is_cuda)
    partial_argmax(logits, candidates := torch.zeros(6, CANDIDATES, dtype=torch.int64, device=device))
    advance_greedy(candidates, tokens, positions, output_ring)
    expected = logits.argmax(-1).tolist()
    assert tokens.tolist() == expected and positions.tolist() == [1, 2, 3, 4, 5, 6] and not candidates.any()
    assert [output_ring[row % 4, row] for row in range(6)] == expected and (output_ring >= 0).sum() == 6
