import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from specialized_decode.runtime.snapshot import Snapshot

STEPS = 0


def counting():
    global STEPS
    STEPS += 1


class Recorder:
    def __init__(self):
        self.inner = SimpleNamespace(seen={"layer": []})

    def __call__(self):
        self.inner.seen["layer"].append(1)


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
        Recorder(),
        Recorder().__call__,
        functools.partial(list.append, [], 1),
        functools.partial(torch.zeros(()).add_, 1),
        lambda kept=[0] * 5000: kept.append(1),
        lambda: [counting() for _ in "a"],
    ],
)
def test_a_hook_that_writes_is_noticed(hook):
    module = nn.Sequential(nn.Linear(2, 2))
    module[0].register_forward_hook(hook)
    snapshot = Snapshot([module])
    assert not snapshot.changed()
    hook()
    assert snapshot.changed()


def test_equal_values_are_no_change_but_new_memory_is():
    module = nn.Linear(2, 2)
    module.scale, module.loop = float("2.5"), module.__dict__
    snapshot = Snapshot([module])
    module.scale = float("2.5")
    module(torch.zeros(2))
    assert not snapshot.changed()
    module.weight.data = module.weight.data.clone()
    assert snapshot.changed()
