"""Tells whether a model is being trained, so that a backward pass will want the memory of a call."""

import weakref

from torch import nn

# A sign of training holds for so many calls: a trainer may generate many times in evaluation mode between two
# of its steps, and a model that is served after its training must become fast again.
CALLS_A_SIGN = 16


class TrainingSigns:
    """A model with trainable weights is being trained if it is in training mode, if one of them has a
    gradient, or if one has been written to since the last call. `requires_grad` alone is no sign, since every
    freshly loaded model has it.
    """

    def __init__(self, host: nn.Module) -> None:
        self._host, self._calls_left = host, 0
        self._versions: dict[int, int] = {}  # by the id of each trainable weight
        self.follow()

    def follow(self) -> None:
        """Finds the weights again. A walk of the modules at each call would delay its return."""
        self._weights = [*map(weakref.ref, self._host.parameters())]

    def count_call(self) -> bool:
        """Looks for signs at the end of a call. Gives whether the model is being trained."""
        alive = (each for reference in self._weights if (each := reference()) is not None)
        trainable = [each for each in alive if each.requires_grad and not each.is_inference()]
        before, self._versions = self._versions, {id(each): each._version for each in trainable}
        has_stepped = any(before.get(key, version) != version for key, version in self._versions.items())
        if self._host.training or has_stepped or any(each.grad is not None for each in trainable):
            self._calls_left = CALLS_A_SIGN
        else:
            self._calls_left = max(0, self._calls_left - 1)
        return bool(trainable and self._calls_left)
