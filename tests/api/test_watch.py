"""A watch sees each way of changing a place, whether or not a dict's version shows it."""

import collections

import pytest
import torch
from torch import nn

from specialized_decode.models.proof.watch import Reads, Watch

CHANGES = {
    "set": lambda held: setattr(held, "eps", 0.5),
    "set past __setattr__": lambda held: object.__setattr__(held, "eps", 0.5),
    "set in the dict": lambda held: vars(held).update(eps=0.5),
    "deleted": lambda held: delattr(held, "eps"),
    "added": lambda held: setattr(held, "forward", abs),
    "hooked": lambda held: held.register_forward_hook(print),
    "hooks replaced": lambda held: setattr(held, "_forward_hooks", {0: print}),
    "empty dict updated": lambda held: held.empty.update({"a": 1}),
    "transposed": lambda held: setattr(held.weight, "data", held.weight.data.T),
    "cut": lambda held: setattr(held.weight, "data", held.weight.data[:2]),
    "retyped": lambda held: setattr(held.weight, "data", held.weight.data.view(torch.bfloat16)),
    "moved": lambda held: setattr(held.weight, "data", held.weight.data.clone()),
    "order changed": lambda held: held.ordered.move_to_end("a"),
    "hooked by hand": lambda held: held._forward_hooks.update({0: print}),
    "method replaced in the base": lambda held: setattr(type(held).__base__, "method", abs),
    "method overridden": lambda held: setattr(type(held), "method", abs),
    "method deleted": lambda held: delattr(type(held).__base__, "method"),
    "class method replaced": lambda held: setattr(type(held).__base__, "made", classmethod(abs)),
    "code replaced": lambda held: setattr(held.function, "__code__", (lambda: 2).__code__),
    "dict replaced": lambda held: setattr(held, "__dict__", dict(vars(held), eps=0.5)),
    "class replaced": lambda held: setattr(held, "__class__", type(held).__base__),
    "method added": lambda held: setattr(type(held).__base__, "missing", abs),
    "base replaced": lambda held: setattr(type(held), "__bases__", (type("Other", (nn.Module,), {}),)),
}


def watched():
    base = type("Base", (nn.Module,), {"method": print, "made": classmethod(print)})
    held, reads = type("Held", (base,), {})(), Reads()
    for name in ("method", "made", "missing"):
        reads.attribute(type(held), name)
    held.eps, held.empty, held.ordered = 1e-5, {}, collections.OrderedDict(a=1, b=1)
    held.weight = weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.float16))
    held.function = lambda x=weight: 1
    reads.kind(held)
    reads.code(held.function)
    reads.layout(held.weight)
    reads.entry(vars(held), "eps")
    reads.size(vars(held))
    reads.collection(vars(held), "_forward_hooks")
    reads.members(held.empty)
    reads.members(held.ordered)
    return held, Watch(reads)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("harmless", [False, True])
def test_a_change_is_seen_also_after_a_harmless_one(change, harmless):
    held, watch = watched()
    for _ in range(100 * harmless):  # often enough for Python to specialize the stores
        held.training, held.eps, held._forward_hooks = False, float("1e-5"), collections.OrderedDict()
        held.function.__defaults__ = (torch.ones(4, 4),)
    held.weight.requires_grad_(not harmless)
    with torch.inference_mode(harmless):
        assert not (watch.changed() or watch.changed())
    CHANGES[change](held)
    assert watch.changed()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_though_another_watch_has_looked_since(change):
    (held, watch), (_, other) = watched(), watched()
    assert not (watch.changed() or other.changed())
    CHANGES[change](held)
    assert not (other.changed() or other.changed())
    assert watch.changed()


def test_no_dict_is_looked_at_while_none_has_been_written_to():
    _, watch = watched()
    watch._dicts = dicts = Counted(watch._dicts)
    for _ in range(5):
        assert not watch.changed()
    assert dicts.looks == [True]


class Counted(list):
    def __init__(self, members):
        super().__init__(members)
        self.looks = []

    def __iter__(self):
        self.looks.append(True)
        return super().__iter__()
