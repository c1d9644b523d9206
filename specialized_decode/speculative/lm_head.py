"""A cheaper LM head for drafts: all of the vocabulary in INT4, so that it favours no language."""

import torch
from torch import Tensor

from ..formats import Int4
from ..matrices import Matrix, QuantizedMatrix

_FORMAT = Int4()
_CLIP = 0.9  # of a group's largest weight; clipping that one rounds the others more finely
_PIECE = 2**22  # weights that are rounded at once


def can_shrink(weight: Matrix) -> bool:
    return isinstance(weight, Tensor) and weight.is_cuda and weight.shape[1] % _FORMAT.group == 0


def shrunk_bytes(weight: Matrix) -> int:
    return _FORMAT.matrix_bytes(*weight.shape) if can_shrink(weight) else 0


@torch.no_grad()
def in_int4(weight: Tensor) -> QuantizedMatrix:
    """Rounds to nearest. A group's largest weight takes the code -8, so its scale may be negative."""
    codes, scales = (
        weight.new_empty(each.size, dtype=getattr(torch, each.dtype))
        for each in _FORMAT.stored(*weight.shape)
    )
    height = max(1, _PIECE // weight.shape[1])
    for rows, own_codes, own_scales in zip(
        *(each.split(height) for each in (weight, codes, scales)), strict=True
    ):
        groups = rows.to(torch.float32, copy=True).unflatten(1, (-1, _FORMAT.group))
        own_scales.copy_(groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0] * (-_CLIP / 8))
        steps = groups.div_(own_scales[..., None]).nan_to_num_().round_().clamp_(-8, 7).add_(8)
        nibbles = steps.flatten(1).to(torch.uint8)
        own_codes.view(torch.uint8).copy_(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)
    return QuantizedMatrix(_FORMAT, (codes, scales), weight.dtype)
