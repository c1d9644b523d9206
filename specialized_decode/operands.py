"""The tensors that kernels and their references work on, grouped by role. Weights are the host's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import UnsupportedError
from .formats import Format, Packed12, Weight
from .matrices import Matrix, format_of, rows_of, tensors_of
from .spec import ExpertsSpec, GdnSpec
from .tactics import Shape

PAGE = 64  # tokens in a page of keys and values
CHUNK = 64  # tokens that a prefill kernel takes at once
MAX_WIDTH = 16  # tokens of one sequence in a verify step
RECENT = MAX_WIDTH + 1  # states that a drafter keeps of a sequence, so that a whole draft can be taken back
BUFFERED = 3  # updates to a GDN state that a large step holds back
ROUND_STOPS = 16  # stop tokens of a sequence that a round heeds
CANDIDATES = 32  # int64 a row, from which the greedy choice is made
FIRST_HOST_SLOT = 1  # of `HostGdnState`
_DEEP = 2048  # tokens of context
_INLINE_BYTES = 64_000  # up to which a copy to the GPU waits for nothing, even from pageable memory


@dataclass(frozen=True)
class Norm:
    """RMSNorm. With `offset` it scales by 1 + weight."""

    weight: Tensor
    eps: float
    offset: bool = False


class LowRank(NamedTuple):
    """LoRA's term beside a weight: `scale` x A^T B^T. A and B are FP32, or as the activations."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Projection:
    """Linear layers that share an input, with the norm before them and the SiLU-multiply or residual sum
    after.
    """

    weights: tuple[Matrix, ...]
    biases: tuple[Tensor | None, ...]
    norm: Norm | None = None
    gated: bool = False
    residual: bool = False
    packed: Weight[Packed12] | None = None  # a copy of all the weights
    # For each weight, if any has one. They are no part of the shape, so a plan serves with and without them.
    low_rank: tuple[LowRank | None, ...] = ()

    @cached_property
    def shape(self) -> Shape:
        """Raises `UnsupportedError` for a mix of formats that no launch takes."""
        first, *others = formats = [*map(format_of, self.weights)]
        plain_parts = formats.count(None) if first else 0
        if any(each != first for each in others[: len(others) - plain_parts]):
            raise UnsupportedError(
                "one launch takes weights of one quantized format, and then plain ones, not "
                + ", ".join(str(each or "plain") for each in formats)
            )
        return Shape(
            outputs=tuple(weight.shape[0] for weight in self.weights),
            inputs=self.weights[0].shape[1],
            bias=any(bias is not None for bias in self.biases),
            norm=self.norm is not None,
            gated=self.gated,
            residual=self.residual,
            dtype=str(self.weights[0].dtype).removeprefix("torch."),
            packed_rows=self.packed.format.rows if self.packed else None,
            quantized=first,
            plain_parts=plain_parts or None,
        )

    def without_terms(self) -> "Projection":
        """As it is planned."""
        return replace(self, low_rank=())

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those of all the weights."""
        return tuple(each for weight in self.weights for each in tensors_of(weight))

    @property
    def codes(self) -> tuple[Tensor, ...]:
        """Each weight's. A plain weight is its own codes."""
        return tuple(tensors_of(weight)[0] for weight in self.weights)

    def weight_in(self, stored_as: Format) -> Weight[Format]:
        """The weights themselves or their copy, whichever has this format."""
        if self.packed and self.packed.format == stored_as:
            return self.packed
        assert stored_as == self.shape.format, f"there are no weights in {stored_as}"
        return Weight(stored_as, self.tensors)


class SharedExpert(NamedTuple):
    gate: Matrix  # in the same format as `up`
    up: Matrix
    down: Matrix
    router: Tensor  # [1, hidden]; the sigmoid of its product scales the expert's output


@dataclass(frozen=True)
class ExpertWeights:
    norm: Norm
    router: Tensor  # [experts, hidden]
    gate_up: Matrix  # [experts, 2 * inner, hidden]; the first two axes are one if it is quantized
    down: Matrix  # [experts, hidden, inner]
    shared: SharedExpert | None
    top_k: int
    normalizes: bool  # the chosen experts' shares add up to 1
    # For decode steps alone: `gate_up` has so many rows of up and as many of gate in turn, if this is not 0.
    up_first: int = 0

    @cached_property
    def spec(self) -> ExpertsSpec:
        return ExpertsSpec(
            len(self.router), self.top_k, self.down.shape[-1], len(self.shared.gate) if self.shared else 0
        )

    def of_expert(self, index: int) -> tuple[Matrix, Matrix]:
        """Its gate and up rows, and its down rows."""
        both, hidden = 2 * self.spec.inner, self.router.shape[1]
        gate_up = rows_of(self.gate_up, index * both, (index + 1) * both)
        if self.up_first and isinstance(gate_up, Tensor):
            gate_up = gate_up.unflatten(0, (-1, 2, self.up_first)).transpose(0, 1).flip(0).flatten(0, 2)
        return gate_up, rows_of(self.down, index * hidden, (index + 1) * hidden)


@dataclass(frozen=True)
class GdnWeights:
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    scale: float
    conv_weight: Tensor | None = None  # [channels, width]
    conv_bias: Tensor | None = None
    norm: Norm | None = None
    interleaved: bool = False  # the inputs are [q, k, v, z] and [b, a], for one key head after another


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
    window: int = 0  # if not 0, a token sees so many, itself among them
    first_seen: int = 0  # no token sees those before this position
    causal: bool = True  # else the rows of a verify step all see each other


class Pages(NamedTuple):
    """Prefill takes only our own pools. A step takes any page of a multiple of 16 tokens, and any strides."""

    keys: Tensor  # [pages, kv heads, PAGE, head dim]
    values: Tensor  # with the same strides
    table: Tensor  # int32 [slots, pages a sequence]


class Shares(NamedTuple):
    """The splits of attention, dealt out among a batch's sequences by their lengths."""

    blocks: Tensor  # int32 [splits in all, 4]: the sequence or -1, its split, and its number of splits
    splits: Tensor  # int32 [sequences]
    most: int  # of one sequence


class DecodeMetadata(NamedTuple):
    """Tokens of some sequences, described on the device. A negative slot is padding.

    In a verify step each sequence has `width` neighbouring rows, of which the last may be padding.
    """

    slots: Tensor
    positions: Tensor
    width: int = 1
    # [2, rows]: where GDN state is read and written, if not both in `slots`.
    state_slots: Tensor | None = None
    starts_late: bool = False  # the projection before fills its SMs; see `footprints`
    cos_sin: Tensor | None = None  # FP32 [rows, rotary dimensions], where a host's table gives the angles
    shares: Shares | None = None  # or else each sequence has as many splits


class HostBatch(NamedTuple):
    """A serving engine's description of a step, in which each request has `width` neighbouring rows."""

    lengths: Tensor  # int32 [requests], with this step's tokens
    places: Tensor  # int64 [rows]: in the engine's cache; negative for padding
    positions: Tensor  # int64 [axes, rows], for the rotary embedding; after an image they lag behind
    width: int


class RotaryTable(NamedTuple):
    cos_sin: Tensor  # [positions, rotary dimensions]: cosines, then sines
    axes: Tensor  # int32 [rotary dimensions / 2]: which of a token's positions each frequency takes


class RoundMetadata(NamedTuple):
    """A round's sequences, and the rows of its verify step, on the device."""

    sequences: Tensor  # [4, sequences]: the last token, the slot, the position, the place in the output ring
    limits: Tensor  # [sequences, 3 + ROUND_STOPS]: `Limits` of csrc/drafting/round.cuh
    rows: Tensor  # [3, sequences * width]: tokens, slots and positions

    @property
    def width(self) -> int:
        return self.rows.shape[1] // len(self.limits)


class MtpNorms(NamedTuple):
    """Each scales by 1 + weight."""

    embedding: Norm
    final: Norm | None  # of the layers that made a state, unless it has been applied
    state: Norm


class DraftState(NamedTuple):
    """A drafter's part of the cache."""

    pages: list[Pages]  # of each of its layers
    recent: Tensor  # [slots, RECENT, features]: the model's latest states, by position


class PendingUpdate(NamedTuple):
    """What each token of a verify step would do to a GDN layer's state."""

    steps: Tensor  # [rows, value heads, K + V + 4]: k, the factors of k in the new state, the decay
    inputs: Tensor  # [rows, channels]


class PendingState(NamedTuple):
    """A GDN layer's state in a verify step, which writes only the pending update."""

    state: GdnState
    pending: PendingUpdate


class UpdateBuffer(NamedTuple):
    """Updates to a GDN layer's state that have not been written to it yet."""

    updates: Tensor  # [slots, key heads, BUFFERED, floats]: `Update` of csrc/gdn/gdn_buffer.cuh
    counts: Tensor  # int32 [slots, key heads]

    @staticmethod
    def floats(spec: GdnSpec) -> int:
        """Of one update."""
        group = spec.value_heads // spec.key_heads
        return spec.key_dim + group * spec.value_dim + max(8, group)

    @classmethod
    def empty(cls, layers: int, spec: GdnSpec, recurrent: Tensor) -> "UpdateBuffer":
        """For so many layers with pools like `recurrent`, stacked."""
        owners, floats = (layers, len(recurrent), spec.key_heads), cls.floats(spec)
        return cls(
            recurrent.new_empty(*owners, BUFFERED, floats), recurrent.new_zeros(owners, dtype=torch.int32)
        )


class BufferedState(NamedTuple):
    """A GDN layer's state in a step that writes it only once the buffer is full."""

    state: GdnState
    buffer: UpdateBuffer


class HostGdnState(NamedTuple):
    """A GDN layer's state in vLLM, where each layer has slots of its own and slot 0 is padding.

    A verify step writes the state after each token to a slot of its own, and starts from that of the last
    accepted token. The first slot has the conv state, with a further column for each draft.
    """

    state: GdnState
    slots: Tensor  # [rows]; in a verify step [requests, at least its width]
    accepted: Tensor | None = None  # int32 [requests], in a verify step: tokens of the step before

    def for_one_token(self, weights: GdnWeights) -> GdnState:
        """Without the conv state's columns for drafts."""
        assert self.state.conv is not None and weights.conv_weight is not None
        return self.state._replace(conv=self.state.conv[..., : weights.conv_weight.shape[1] - 1])


class Accepted(NamedTuple):
    slot: int
    first_row: int
    tokens: int


State = Pages | GdnState | BufferedState | PendingState | HostGdnState


class Segment(NamedTuple):
    """Tokens `start` to `start + length` of a packed batch, which continue a sequence at `position`."""

    start: int
    length: int
    position: int
    read_slot: int
    write_slot: int  # negative: neither GDN state nor pages are written


class PrefillSize(NamedTuple):
    tokens: int
    segments: int
    # 2 where some segments write and some do not: those that do not then see what the others wrote.
    phases: int = 1
    is_deep: bool = False  # some segment follows a long context

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "PrefillSize":
        return cls(
            sum(each.length for each in segments),
            len(segments),
            len({each.write_slot < 0 for each in segments}) or 1,
            any(each.position >= _DEEP for each in segments),
        )


class PrefillMetadata:
    """A packed batch, after which there may be padding.

    Its tables are built once a pass and reach the device in one copy.

    With `room`, the tables keep their size and address, so a graph can hold them, and `load` takes any batch
    that fits.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, room: PrefillSize | None = None
    ) -> None:
        tokens, count, self.phases, self.is_deep = room or PrefillSize.of(segments)
        chunks = (
            (tokens + (CHUNK - 1) * count) // CHUNK
            if room
            else sum(-(-segment.length // CHUNK) for segment in segments)
        )
        sizes = (1, 6 * count, 2 * min(tokens, chunks), tokens, tokens)
        # Triton compiles anew for a pointer that is not 16-byte aligned, so each part starts on such a
        # boundary.
        self._sizes = [size + -size % 4 for size in sizes]
        self._tables = torch.empty(sum(self._sizes), dtype=torch.int32, device=device)
        parts = [part[:size] for part, size in zip(self._tables.split(self._sizes), sizes, strict=True)]
        self.used = parts[0]  # the tokens before the padding
        self.table = parts[1].view(
            -1, 6
        )  # a Segment, then its first chunk; a spare one has no length and writes nothing
        self.chunks = parts[2].view(
            -1, 2
        )  # the segment, and the offset in it; a spare one lies beyond its segment
        self.tokens = DecodeMetadata(slots=parts[3], positions=parts[4])  # with each one's write slot
        self.load(segments)

    def load(self, segments: Sequence[Segment]) -> None:
        table, chunks, slots, positions = (list[int]() for _ in range(4))
        for index, segment in enumerate(segments):
            table += [*segment, len(chunks) // 2]
            for offset in range(0, segment.length, CHUNK):
                chunks += [index, offset]
            slots += [segment.write_slot] * segment.length
            positions += range(segment.position, segment.position + segment.length)
        table += [0, 0, 0, 0, -1, 0] * (len(self.table) - len(segments))
        chunks += [0, len(slots)] * (len(self.chunks) - len(chunks) // 2)
        values = list[int]()
        for part, size in zip(([len(slots)], table, chunks, slots, positions), self._sizes, strict=True):
            values += part + [-1 if part is slots else 0] * (size - len(part))
        self.all, self.length = tuple(segments), len(slots)
        upload_to(self._tables, values)


def upload_to(target: Tensor, values: Sequence[float] | Sequence[Sequence[int]]) -> None:
    """Without waiting for the work that is queued on the device."""
    target.copy_(_staged(values, target.device, target.dtype), non_blocking=True)


def upload(
    values: Sequence[int] | Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype = torch.int32
) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def _staged(
    values: Sequence[float] | Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
) -> Tensor:
    staged = torch.tensor(values, dtype=dtype, device="cpu")
    return staged.pin_memory() if device.type == "cuda" and staged.nbytes > _INLINE_BYTES else staged
