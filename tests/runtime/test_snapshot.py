import dataclasses
import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from specialized_decode.runtime.snapshot import Snapshot

from .. import tensors

STEPS = 0


def counting():
    global STEPS
    STEPS += 1


class Recorder:
    def __init__(self):
        self.inner = SimpleNamespace(seen={"layer": []})

    def __call__(self):
        self.inner.seen["layer"].append(1)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0
    shared = 0

    def own(self):
        self.count += 1

    def of_the_class(self):
        type(self).shared += 1


class Indirect:
    def __call__(self):
        self.helper()

    def helper(self):
        counting()


def in_another_module():
    tensors.CALLS = tensors.CALLS + 1


def closure():
    count = 0

    def hook():
        nonlocal count
        count += 1

    return hook


@pytest.mark.parametrize(
    "hook",
    [
        counting,
        closure(),
        Slotted().own,
        Slotted().of_the_class,
        Indirect(),
        in_another_module,
        functools.partial(np.ndarray.fill, np.zeros(3), 1),
        Recorder(),
        Recorder().__call__,
        functools.partial(list.append, [], 1),
        functools.partial(torch.zeros(()).add_, 1),
        lambda kept=[0] * 5000: kept.append(1),
        lambda: [counting() for _ in "a"],
    ],
)
def test_a_hook_that_writes_is_noticed(hook, monkeypatch):
    monkeypatch.setattr(tensors, "CALLS", 0, raising=False)
    module = nn.Sequential(nn.Linear(2, 2))
    module[0].register_forward_hook(hook)
    snapshot = Snapshot([module])
    assert not snapshot.changed()
    hook()
    assert snapshot.changed()


@pytest.mark.parametrize("hook", [functools.partial(next, itertools.count()), lambda: random.random(), lambda: np.random.rand()])
def test_state_that_cannot_be_seen_counts_as_changed(hook):
    assert Snapshot([hook]).changed()


def test_equal_values_are_no_change_but_new_memory_is():
    module = nn.Linear(2, 2)
    module.scale, module.loop = float("2.5"), module.__dict__
    snapshot = Snapshot([module])
    module.scale = float("2.5")
    module(torch.zeros(2))
    assert not snapshot.changed()
    module.weight.data = module.weight.data.clone()
    assert snapshot.changed()
