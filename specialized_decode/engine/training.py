"""Tells whether a model is being trained, so that a backward pass will want the memory of a call."""

import weakref

from torch import nn

from .optimizers import optimizer_steps

# A sign of training holds for so many calls: a trainer may generate many times in evaluation mode between two
# of its steps, and a model that is served after its training must become fast again.
CALLS_A_SIGN = 16


class TrainingSigns:
    """A model with trainable weights is being trained if it is in training mode, if one of them has a
    gradient, or if one has been written to since the last call. `requires_grad` alone is no sign, since every
    freshly loaded model has it.
    """

    def __init__(self, host: nn.Module) -> None:
        self._host, self._calls_left, self._steps = host, 0, optimizer_steps()
        self._steps_seen = self._steps.count
        self._versions: dict[int, int] = {}  # by the id of each trainable weight
        self._seen: tuple[bool, bool] | None = None  # in this call: a trainable weight, and a sign
        self.follow()

    def follow(self) -> None:
        """Finds the modules with weights again. A walk at each call would delay its return.

        A weak reference to a weight itself would make torch refuse to swap it, as `to` does for torchao's.
        """
        self._owners = [weakref.ref(each) for each in self._host.modules() if each._parameters]

    def look(self) -> tuple[bool, bool]:
        """Once in a call, since it takes up to a millisecond."""
        if self._seen is None:
            self._seen = self._look()
        return self._seen

    def count_call(self) -> bool:
        """At the end of a call. Gives whether the model is being trained."""
        (is_trainable, has_sign), self._seen = self.look(), None
        self._calls_left = CALLS_A_SIGN if self._host.training or has_sign else max(0, self._calls_left - 1)
        return is_trainable and self._calls_left > 0

    def _look(self) -> tuple[bool, bool]:
        trainable = [
            each
            for reference in self._owners
            if (owner := reference()) is not None
            for each in owner._parameters.values()
            if each is not None and each.requires_grad and not each.is_inference()
        ]
        return bool(trainable), self._were_written(trainable) or any(x.grad is not None for x in trainable)

    def _were_written(self, weights: list[nn.Parameter]) -> bool:
        """Since the last look."""
        since, self._steps_seen = self._steps_seen, self._steps.count
        before, self._versions = self._versions, {id(each): each._version for each in weights}
        return self._steps.reached(weights, since) or (
            before != self._versions
            and any(before.get(key, version) != version for key, version in self._versions.items())
        )
