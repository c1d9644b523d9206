"""A serving engine's description of a decode or verify step, as ours."""

import torch

from ..operands import DecodeMetadata, HostBatch, RotaryTable


def host_rows(batch: HostBatch, rotary: RotaryTable) -> DecodeMetadata:
    rows = torch.arange(len(batch.places), dtype=torch.int32, device=batch.places.device)
    requests = rows // batch.width
    old = batch.lengths[requests] - batch.width
    is_live = (batch.places >= 0) & (old >= 0)
    positions = batch.positions[rotary.axes.repeat(2)].T * is_live[:, None]
    cos_sin = rotary.cos_sin.gather(0, positions).float() * is_live[:, None]
    offsets = (old + rows % batch.width) * is_live
    return DecodeMetadata(requests.where(is_live, -1), offsets, batch.width, cos_sin=cos_sin)
