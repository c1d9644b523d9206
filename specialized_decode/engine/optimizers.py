"""Counts the steps of torch's optimizers. A fused one writes weights without changing their versions."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class OptimizerSteps:
    """Those of the whole process. It holds no optimizer and no weight."""

    def __init__(self) -> None:
        self.count = 0
        self._latest: dict[int, int] = {}  # the count at each weight's latest step, by its id
        register_optimizer_step_post_hook(self._note)

    def reached(self, weights: Iterable[Tensor], since: int) -> bool:
        """Whether an optimizer with one of the weights has stepped since `count` had that value."""
        return self.count > since and any(self._latest.get(id(each), 0) > since for each in weights)

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # the step would be compiled again for each count
            return
        self.count += 1
        for group in optimizer.param_groups:
            self._latest.update(dict.fromkeys(map(id, group["params"]), self.count))


@cache
def optimizer_steps() -> OptimizerSteps:
    """Counts from the first call on. The hook stays, since removing it could break a step in any thread."""
    return OptimizerSteps()
