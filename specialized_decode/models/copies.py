"""BF16 copies of the FP32 weights that a trainer runs under autocast."""

from collections import defaultdict, deque

import torch
from torch import Tensor

NO_ROOM = "there is no memory for a bfloat16 copy of its float32 weights; load it in bfloat16"
NEEDS_AUTOCAST = "load it in bfloat16, or call generate under bfloat16 autocast"


class WeightCopies:
    """Those of one binding. They are right only after `refresh`, if an `earlier` binding's are used again.

    Those are handed out in the order in which they were made, so the same model gets the same addresses.
    """

    def __init__(self, earlier: "WeightCopies | None" = None) -> None:
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}  # each weight and its copy, by the weight's id
        self._spare = defaultdict[object, deque[Tensor]](deque)
        for _, copy in earlier._pairs.values() if earlier else ():
            self._spare[copy.shape, copy.device].append(copy)
        self.is_doubted = False  # a user's code may have written to a weight since the last refresh

    def of(self, weight: Tensor) -> Tensor:
        """A new one has no memory until `fill`, so a binding that is refused costs none."""
        if id(weight) not in self._pairs:
            spare = self._spare[weight.shape, weight.device]
            self._pairs[id(weight)] = weight, spare.popleft() if spare else _hollow(weight)
        return self._pairs[id(weight)][1]

    def fill(self) -> None:
        self._spare.clear()
        for weight, copy in self._pairs.values():
            if not copy.untyped_storage().nbytes():
                copy.untyped_storage().resize_(copy.nbytes)
                copy.copy_(weight.detach())

    def take_over(self, later: "WeightCopies") -> None:
        self._pairs = later._pairs

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self._pairs.values())

    def refresh(self) -> None:
        self.is_doubted = False
        pairs = self._pairs.values()
        torch._foreach_copy_([copy for _, copy in pairs], [weight for weight, _ in pairs])


def _hollow(weight: Tensor) -> Tensor:
    copy = torch.empty_like(weight, dtype=torch.bfloat16)
    copy.untyped_storage().resize_(0)
    return copy
