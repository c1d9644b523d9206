"""Which copies are made, kept, rewritten and dropped."""

import pytest
import torch

import specialized_decode as sd
from specialized_decode.kernels import packing
from specialized_decode.models.binding import bind
from specialized_decode.runtime import packs
from specialized_decode.runtime.packs import Packs

from ..kernels.test_packing import bits_of, unpacked
from ..models import make_model


@pytest.fixture
def host(device):
    return make_model("llama", device, torch.bfloat16, num_hidden_layers=1, vocab_size=40, intermediate_size=48, head_dim=32)


def assert_current(held, count=5):
    copies = [site.projection for site in held.model.sites() if site.projection.packed]
    assert len(copies) == count and all(torch.equal(unpacked(each)[0], bits_of(each)) for each in copies)


def test_one_flipped_bit_has_its_matrix_repacked_where_it_lies(host, launches):
    held = Packs(bind(host))
    model = held.model
    held.refresh()
    assert launches["pack"] == 5 and held.shortfall() is None
    host.model.layers[0].mlp.up_proj.weight.data.view(torch.int16)[40, 77] ^= 1
    assert not held.written()
    held.refresh()
    assert launches["pack"] == 6 and held.model is model
    assert_current(held)
    with torch.no_grad():
        host.lm_head.weight.mul_(2)
    assert held.written()
    held.refresh()
    assert launches["pack"] == 7 and not held.written()


def test_a_new_binding_keeps_the_copies_that_still_hold(host, launches):
    held = Packs(bind(host))
    host.lm_head.weight.data = host.lm_head.weight.data.clone()
    host.model.layers[0].mlp.down_proj.weight.data = host.model.layers[0].mlp.down_proj.weight.data * 3
    assert_current(Packs(bind(host), held))
    assert launches["pack"] == 6


def test_a_matrix_with_too_many_outliers_stays_as_it_is_for_as_long_as_it_has_them(host):
    held, weight = Packs(bind(host)), host.model.layers[0].mlp.down_proj.weight.data
    kept, size = weight.clone(), held.nbytes
    weight[:, ::3] = 0
    held.refresh()
    assert_current(held, 4)
    assert held.shortfall().startswith("model.layers.0.mlp.down_proj stays unpacked: more than one") and held.nbytes < size
    weight.copy_(kept)
    held.refresh()
    assert_current(held)


@pytest.mark.parametrize("trouble", ["too little is free", "the allocator refuses", "the kernel fails"])
def test_without_memory_or_a_kernel_nothing_is_packed_until_the_next_binding(host, monkeypatch, launches, trouble):
    def fail(*_):
        raise sd.KernelError("pack.cu does not compile") if "kernel" in trouble else torch.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch:
        if "free" in trouble:
            patch.setattr(packs, "_free_bytes", lambda device: 2**30)
        else:
            patch.setattr(packing, "pack" if "kernel" in trouble else "empty_copy", fail)
        held = Packs(model := bind(host))
    held.refresh()
    assert held.model is model and not held.nbytes and launches["checksum"] == 1
    assert held.shortfall().startswith(
        "no weights are packed: " + ("pack.cu" if "kernel" in trouble else "a packed copy does not fit")
    )
    assert_current(Packs(model, held))
