"""Packed copies of a model's projections, and the checksums that tell when one has gone stale."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import jit
from .._signals import uninterrupted
from ..errors import KernelError, first_line, warn
from ..formats import Packed12, Weight
from ..kernels import packing
from ..models.model import Model
from ..models.parts import FusedLinear
from ..operands import Projection
from .optimizers import optimizer_steps

HOST_READS = "no weights are packed: the model's own step reads them"

_SPARE_BYTES = 2**30  # left free for planning, state and prompts
_NO_ROOM = "a packed copy does not fit in the GPU's memory, with 1 GiB to spare"
_CROWDED = (
    f"more than one weight in {Packed12.WEIGHTS_AN_OUTLIER} of some rows is far from the others in size"
)
_TOO_WIDE = f"it has more than {Packed12.MAX_INPUTS} input features"


class _Entry(NamedTuple):
    checksum: int | None = None  # of the weights that it holds for; without one, packing is tried again
    copy: Weight[Packed12] | None = None
    reason: str | None = None  # why there is none


def can_pack(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_packable(site: FusedLinear) -> bool:
    return not site.projection.shape.quantized and site.projection.shape.dtype != "float16"


def has_room(size: int, device: torch.device) -> bool:
    """For weights that only add speed."""
    return size + _SPARE_BYTES <= jit.allocatable_bytes(device)


def _new_copies(projections: Sequence[Projection], device: torch.device) -> list[Weight[Packed12]] | None:
    """All or none: a copy that took the last of the memory would only move the failure to the
    first prompt.
    """
    chosen = [(each, Packed12.for_shape(each.shape, jit.gpu_of(device).sms)) for each in projections]
    try:
        if not has_room(sum(packed.nbytes(each.shape) for each, packed in chosen), device):
            return None
        return [packing.empty_copy(each, packed.rows) for each, packed in chosen]
    except torch.OutOfMemoryError:
        return None


class Packs:
    """`model` is the followed one, with a packed copy at each site that has one.

    A copy is rewritten where it lies.
    """

    def __init__(self, model: Model) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self.follow(model)

    def follow(self, model: Model) -> None:
        """Keeps the copies that may still hold for a new binding.

        None is in `model` until the next `refresh`.
        """
        self._versions: list[int] | None = None
        self.model = self._plain = model
        self._device = model.embedding.device
        self._linears = {self._key(site): site for site in model.linears() if _is_packable(site)}
        self._entries = {key: self._entries.get(key, _Entry()) for key in self._linears}
        weights = [site.projection.tensors for site in self._linears.values()]
        self._versioned = [weight for group in weights for weight in group if not weight.is_inference()]
        self._checksums = packing.Checksums(weights)

    @property
    def nbytes(self) -> int:
        return sum(entry.copy.nbytes for entry in self._entries.values() if entry.copy)

    def shortfall(self) -> str | None:
        """What is not packed, and why."""
        left = [(self._linears[key], entry.reason) for key, entry in self._entries.items() if entry.reason]
        if not left:
            return (
                None if self._linears else "no weights are packed: the step reads no BF16 projection itself"
            )
        site, reason = left[0]
        if len(left) == len(self._linears):
            return f"no weights are packed: {reason}"
        more = f" (and so do {len(left) - 1} more)" if len(left) > 1 else ""
        return f"{', '.join(site.modules) or site.operation} stays unpacked{more}: {reason}"

    def is_due(self) -> bool:
        """Whether torch has counted a write to a weight, or an optimizer has stepped, since the last refresh.

        It misses other writes through `.data`.
        """
        return self._versions != self._read_versions()

    def _read_versions(self) -> list[int]:
        return [optimizer_steps().count, *[weight._version for weight in self._versioned]]

    def refresh(self) -> None:
        """Reads every weight once, and repacks what has changed.

        `model` is a new object if a copy has come or gone.
        """
        if not self.nbytes and not self.is_due():
            return
        with uninterrupted():
            versions, self._versions = self._read_versions(), None
            try:
                sums = zip(self._linears, self._checksums(), strict=True)
                self._repack({key: now for key, now in sums if now != self._entries[key].checksum})
            except (KernelError, torch.OutOfMemoryError) as error:
                reason = first_line(error) if isinstance(error, KernelError) else _NO_ROOM
                self._entries = dict.fromkeys(self._linears, _Entry(reason=reason))
            copies = (entry.copy for entry in self._entries.values())
            if any(
                site.projection.packed is not copy
                for site, copy in zip(filter(_is_packable, self.model.linears()), copies, strict=True)
            ):
                self.model = self._with_copies()
            self._versions = versions

    def _key(self, site: FusedLinear) -> Hashable:
        return site.operation, site.modules, site.projection.shape, self._device

    def _with_copies(self) -> Model:
        own = {
            key: replace(site.projection, packed=self._entries[key].copy)
            for key, site in self._linears.items()
        }
        apart = self._plain.calls or self._plain.spec.experts  # other weights are read between two sites
        following = {} if apart else dict(zip(own, list(own.values())[1:], strict=False))
        return self._plain.with_linears(
            lambda site: replace(
                site,
                projection=own.get(key := self._key(site), site.projection),
                following=following.get(key),
            )
        )

    def _repack(self, sums: Mapping[Hashable, int]) -> None:
        """`sums` are the checksums of the sites that have changed."""
        entries, plain = self._entries, {key: self._linears[key].projection for key in sums}
        for key, projection in plain.items():
            too_wide = projection.shape.inputs > Packed12.MAX_INPUTS
            entries[key] = _Entry(sums[key], reason=_TOO_WIDE) if too_wide else _Entry(copy=entries[key].copy)
        if lacking := [key for key in sums if not entries[key].copy and not entries[key].reason]:
            copies = _new_copies([plain[key] for key in lacking], self._device)
            for index, key in enumerate(lacking):
                entries[key] = _Entry(copy=copies[index]) if copies else _Entry(reason=_NO_ROOM)
        if due := [key for key in sums if entries[key].copy]:
            overflowed = torch.zeros(len(due), dtype=torch.int32, device=self._device)
            for key, flag in zip(due, overflowed, strict=True):
                packing.pack(replace(plain[key], packed=entries[key].copy), flag)
            for key, is_void in zip(due, overflowed.tolist(), strict=True):
                entries[key] = (
                    _Entry(sums[key], reason=_CROWDED) if is_void else _Entry(sums[key], entries[key].copy)
                )


def packed_model(model: Model) -> Model:
    """For measuring, while the weights stay as they are. Warns of what is not packed."""
    (packs := Packs(model)).refresh()
    if message := packs.shortfall():
        warn(message)
    return packs.model
