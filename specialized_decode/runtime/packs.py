"""Packed copies of a model's projections, and the checksums that tell when one has gone stale."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import jit
from ..errors import KernelError, first_line, warn
from ..kernels import packing
from ..models.model import Model
from ..operands import PackedCopy, Projection
from ..tactics import Shape
from .turns import uninterrupted

HOST_READS = "no weights are packed: the model's own step reads them"

_SPARE_BYTES = 2**30  # left free for planning, state and prompts


class _Entry(NamedTuple):
    checksum: int
    copy: PackedCopy | None = None
    reason: str | None = None  # why there is none


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _new_copies(projections: Sequence[Projection]) -> list[PackedCopy]:
    """All or none: a copy that took the last of the memory would only move the failure to the first prompt."""
    device = projections[0].weights[0].device
    rows = [packing.rows_for(each.shape, jit.gpu_of(device)) for each in projections]
    needed = sum(tiles * size for tiles, size in map(packing.size_of, (each.shape for each in projections), rows))
    if needed + _SPARE_BYTES > (free := _free_bytes(device)):
        raise torch.OutOfMemoryError(f"it takes {needed / 1e9:.1f} GB, {free / 1e9:.1f} are free, and 1 must stay free")
    return [*map(packing.empty_copy, projections, rows)]


class Packs:
    """`model` is the given one with a packed copy at each site that has one. A copy is rewritten where it lies."""

    def __init__(self, model: Model, previous: "Packs | None" = None) -> None:
        """Takes over the copies of `previous` that still fit."""
        self.model = self._plain = model
        self._sites = list(model.sites())
        self._keys = [(index, site.projection.shape, model.embedding.device) for index, site in enumerate(self._sites)]
        self._entries: dict[tuple[int, Shape, torch.device], _Entry] = previous._entries if previous else {}
        for key in self._entries.keys() - {key for key in self._keys if key in self._entries and self._entries[key].copy}:
            del self._entries[key]
        self._versioned = [weight for site in self._sites for weight in site.projection.weights if not weight.is_inference()]
        self._versions: list[int] = []
        self._checksums = packing.Checksums([site.projection.weights for site in self._sites]) if self._sites else list
        self._update()

    @property
    def nbytes(self) -> int:
        return sum(entry.copy.tiles.nbytes for entry in self._entries.values() if entry.copy)

    def shortfall(self) -> str | None:
        """What is not packed, and why."""
        reasons = [
            (site, reason) for site, key in zip(self._sites, self._keys, strict=True) if (reason := self._entries[key].reason)
        ]
        if not reasons:
            return None if self._sites else "no weights are packed: the step reads none of the model's projections itself"
        site, reason = reasons[0]
        if len(reasons) == len(self._sites):
            return f"no weights are packed: {reason}"
        more = f" (and so do {len(reasons) - 1} more)" if len(reasons) > 1 else ""
        return f"{', '.join(site.modules) or site.operation} stays unpacked{more}: {reason}"

    def written(self) -> bool:
        """Whether torch has counted a write to a weight since the last refresh. It misses some, such as those through `.data`."""
        return self._versions != [weight._version for weight in self._versioned]

    def refresh(self) -> None:
        """Reads every weight once, and repacks what has changed. `model` is a new object if a copy has come or gone."""
        if self.nbytes or self.written():
            self._update()

    def _update(self) -> None:
        with uninterrupted():
            versions = [weight._version for weight in self._versioned]
            try:
                sums, entries = self._checksums(), self._entries
                self._repack(
                    {i: sums[i] for i, key in enumerate(self._keys) if key not in entries or entries[key].checksum != sums[i]}
                )
            except (KernelError, torch.OutOfMemoryError) as error:
                reason = (
                    first_line(error)
                    if isinstance(error, KernelError)
                    else f"a packed copy does not fit: {first_line(error):.90}"
                )
                self._entries.update(dict.fromkeys(self._keys, _Entry(0, None, reason)))
            copies = [self._entries[key].copy for key in self._keys]
            if any(site.projection.packed is not copy for site, copy in zip(self.model.sites(), copies, strict=True)):
                own = dict(zip(map(id, self._sites), copies, strict=True))
                self.model = self._plain.with_sites(
                    lambda site: replace(site, projection=replace(site.projection, packed=own[id(site)]))
                )
            self._versions = versions

    def _repack(self, sums: Mapping[int, int]) -> None:
        """`sums` are the new checksums, by the index of their site."""
        plain = {index: self._sites[index].projection for index in sums}
        for index in [index for index, each in plain.items() if each.shape.inputs > packing.MAX_INPUTS]:
            self._entries[self._keys[index]] = _Entry(sums[index], None, f"it has more than {packing.MAX_INPUTS} input features")
            del plain[index]
        if not plain:
            return
        copies = {index: self._entries.get(self._keys[index], _Entry(0)).copy for index in plain}
        if new := [index for index, copy in copies.items() if copy is None]:
            copies |= zip(new, _new_copies([plain[index] for index in new]), strict=True)
        overflowed = torch.zeros(len(plain), 1, dtype=torch.int32, device=self._plain.embedding.device)
        for (index, projection), flag in zip(plain.items(), overflowed, strict=True):
            packing.pack(replace(projection, packed=copies[index]), flag)
        crowded = f"more than one weight in {packing.WEIGHTS_AN_OUTLIER} of some rows is far from the others in size"
        for index, (is_void,) in zip(plain, overflowed.tolist(), strict=True):
            self._entries[self._keys[index]] = (
                _Entry(sums[index], None, crowded) if is_void else _Entry(sums[index], copies[index])
            )


def packed_model(model: Model | None) -> Model | None:
    """For measuring, while the weights stay as they are. Warns of what is not packed."""
    packs = Packs(model) if model else None
    if message := packs.shortfall() if packs else HOST_READS:
        warn(message)
    return packs.model if packs else None
