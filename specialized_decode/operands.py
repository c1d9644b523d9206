"""The tensors that kernels and their references work on, grouped by role. Weights are the host's own, never copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .tactics import Shape

PAGE = 64  # tokens in a page of keys and values
CHUNK = 64  # tokens that a prefill kernel takes at once
CANDIDATES = 32  # int64 a row, from which the greedy choice is made


@dataclass(frozen=True)
class Norm:
    """RMSNorm. With `offset` it scales by 1 + weight."""

    weight: Tensor
    eps: float
    offset: bool = False


@dataclass(frozen=True)
class Projection:
    """Linear layers that share an input, with the norm before them and the SiLU-multiply or residual sum after."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    norm: Norm | None = None
    gated: bool = False
    residual: bool = False

    @cached_property
    def shape(self) -> Shape:
        return Shape(
            outputs=tuple(weight.shape[0] for weight in self.weights),
            inputs=self.weights[0].shape[1],
            bias=any(bias is not None for bias in self.biases),
            norm=self.norm is not None,
            gated=self.gated,
            residual=self.residual,
            dtype=str(self.weights[0].dtype).removeprefix("torch."),
        )


@dataclass(frozen=True)
class GdnWeights:
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    scale: float
    conv_weight: Tensor | None = None  # [channels, width]
    conv_bias: Tensor | None = None
    norm: Norm | None = None


class GdnState(NamedTuple):
    recurrent: Tensor  # [slots, value heads, V, K]; either of the last two axes is contiguous
    conv: Tensor | None  # [slots, channels, width or width - 1]: the last inputs, oldest first


@dataclass(frozen=True)
class AttentionWeights:
    frequencies: Tensor  # FP32 [rotary dimensions / 2]
    rotary_scale: float
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gated: bool = False  # each head of q is followed by its output gate


class Pages(NamedTuple):
    keys: Tensor  # [pages, kv heads, PAGE, head dim]
    values: Tensor
    table: Tensor  # int32 [slots, pages a sequence]


class Rows(NamedTuple):
    """One token for each of some sequences, described on the device. A negative slot is padding."""

    slots: Tensor
    positions: Tensor


class Segment(NamedTuple):
    """Tokens `start` to `start + length` of a packed batch, which continue a sequence at `position`."""

    start: int
    length: int
    position: int
    read_slot: int
    write_slot: int  # negative: the GDN state is not written


class Segments:
    """A packed batch, after which there may be padding. Its tables are built once a pass and reach the device in one copy."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.all = tuple(segments)
        table: list[int] = []
        chunks: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for index, segment in enumerate(segments):
            table += [*segment, len(chunks) // 2]
            for offset in range(0, segment.length, CHUNK):
                chunks += [index, offset]
            positions += range(segment.position, segment.position + segment.length)
            slots += [segment.read_slot] * segment.length
        parts = (table, chunks, positions, slots)
        # Triton compiles anew for a pointer that is not 16-byte aligned, so each part starts on such a boundary.
        padded = [part + [0] * (-len(part) % 4) for part in parts]
        pieces = upload([value for part in padded for value in part], device).split([len(part) for part in padded])
        on_device = [piece[: len(part)] for piece, part in zip(pieces, parts, strict=True)]
        self.table = on_device[0].view(-1, 6)  # a Segment, then its first chunk
        self.chunks = on_device[1].view(-1, 2)  # the segment, and the offset in it
        self.tokens = Rows(slots=on_device[3], positions=on_device[2])


def upload(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Integers on the device, without waiting for the work that is queued there."""
    staged = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
