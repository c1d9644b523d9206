"""Buffering the updates to a GDN state changes no bit of an output, nor of the state once it is flushed."""

import random

import pytest
import torch

from specialized_decode import jit
from specialized_decode.kernels.gdn_decode import gdn_decode, gdn_flush, takes_buffer
from specialized_decode.kernels.gdn_verify import pools_of
from specialized_decode.operands import BUFFERED, BufferedState, GdnState, UpdateBuffer
from specialized_decode.reference import gdn_buffered as reference
from specialized_decode.spec import GdnSpec

from ..gpus import GPUS
from ..tensors import NAN, error, same_bits
from .gdn_cases import SHIPPED, make_case


def copy_of(state):
    return GdnState(*(pool.clone() for pool in state))


def new_buffer(layers, spec, state):
    (buffer := UpdateBuffer.empty(layers, spec, state.recurrent)).updates.fill_(NAN)
    return buffer


def step(case, state, slots, buffer=None):
    out = case.inputs[3].new_full(case.inputs[3].shape, NAN)
    gdn_decode(*case.inputs, case.weights, state, slots, slots, out, chained=True, buffer=buffer)
    return out


@pytest.mark.parametrize("spec", [SHIPPED, GdnSpec(3, 9, 32, 96, 2), GdnSpec(2, 16, 64, 32, 4)], ids=str)
def test_rows_that_come_and_go_get_the_bits_of_steps_that_write(device, launches, spec):
    rows, draw = 3 * jit.gpu_of(device).sms // spec.key_heads + 1, random.Random(0)
    case = make_case(spec, rows, device, slots=rows + 2)
    # The first layer takes no step, and so no flush may change it.
    layers, untouched = [copy_of(case.state), copy_of(case.state)], case.state.recurrent.clone()
    both, pools = new_buffer(2, spec, case.state), pools_of(layers)
    buffer, seen = UpdateBuffer(*(each[1] for each in both)), set()
    for _ in range(2 * BUFFERED + 3):
        chosen = [slot if draw.random() < 0.85 else -1 for slot in draw.sample(range(rows + 2), rows)]
        slots = torch.tensor(chosen, dtype=torch.int32, device=device)
        for each in case.inputs:
            each.normal_()
        before = layers[1].recurrent.clone()
        assert same_bits(step(case, layers[1], slots, buffer), step(case, case.state, slots))
        held = buffer.counts[:, 0] > 0
        assert same_bits(layers[1].recurrent[held], before[held])
        assert same_bits(layers[1].recurrent[~held], case.state.recurrent[~held])
        seen |= {*buffer.counts.flatten().tolist()}
        gdn_flush(layers, pools, both, slots.new_tensor([draw.randrange(rows + 2)]))
    gdn_flush(layers, pools, both, slots.new_tensor(range(rows + 2)))
    assert all(map(same_bits, layers[1], case.state)) and same_bits(layers[0].recurrent, untouched)
    assert not both.counts.any() and seen == {*range(BUFFERED + 1)}
    assert launches.keys() == {"gdn_batch", "gdn_flush"}


def test_the_reference_flushes_what_the_kernel_has_buffered_and_goes_on_from_it(device):
    spec = GdnSpec(3, 9, 32, 96, 2)
    case, slots = make_case(spec, 4, device), torch.arange(4, dtype=torch.int32, device=device)
    both, state = new_buffer(1, spec, case.state), copy_of(case.state)
    buffer, out = UpdateBuffer(*(each[0] for each in both)), torch.empty_like(case.inputs[3])
    step(case, state, slots, buffer), step(case, case.state, slots)
    reference.gdn_buffered(case.inputs, case.weights, BufferedState(state, buffer), slots, out)
    assert error(out, step(case, case.state, slots)) < 5e-3 and (buffer.counts == 2).all()
    reference.gdn_flush([state], both, slots)
    assert error(state.recurrent, case.state.recurrent) < 1e-5


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize("spec", [GdnSpec(16, 16 * group, 128, 128, 4) for group in (1, 2, 3, 8)], ids=str)
def test_a_buffer_is_taken_only_if_it_leaves_the_ring_two_stages(gpu, spec, monkeypatch):
    case, kernels = make_case(spec, 64, "cpu", slots=1), []
    monkeypatch.setattr(jit, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(jit, "launch", lambda kernel, *_, **__: kernels.append(kernel))
    buffer = UpdateBuffer(*(each[0] for each in new_buffer(1, spec, case.state)))
    step(case, case.state, torch.zeros(64, dtype=torch.int32), buffer)
    is_taken = takes_buffer(64, spec, case.state.recurrent, gpu)
    assert is_taken == (dict(kernels[0].constants)["kStages"] >= 2) and (is_taken or gpu.arch == "sm_120")
