import pytest
import torch

from specialized_decode.kernels.gdn_decode import gdn_decode
from specialized_decode.kernels.gdn_verify import gdn_accept, gdn_verify, pools_of
from specialized_decode.operands import Accepted, DecodeMetadata, GdnState, PendingUpdate
from specialized_decode.reference.gdn_prefill import run_sequence

from ..tensors import NAN, error, in_fp64, same_bits
from .gdn_cases import SHIPPED, UNEQUAL, make_case


def verified(spec, width, slots, device):
    """Two layers. Gives their cases, their outputs and their pending updates."""
    rows = DecodeMetadata(
        *torch.tensor([slots, slots], dtype=torch.int32, device=device).repeat_interleave(width, 1), width
    )
    cases, count = [make_case(spec, len(rows.slots), device) for _ in "ab"], len(rows.slots)
    steps = torch.full((2, count, spec.value_heads, spec.key_dim + spec.value_dim + 4), NAN, device=device)
    pending = PendingUpdate(
        steps, torch.full((2, count, spec.channels), NAN, device=device, dtype=torch.bfloat16)
    )
    outs = [torch.full_like(case.inputs[3], NAN) for case in cases]
    for case, update, out in zip(cases, map(PendingUpdate, *pending), outs, strict=True):
        before = [pool.clone() for pool in case.state]
        gdn_verify(case.inputs, case.weights, case.state, update, rows, out)
        assert all(map(same_bits, case.state, before))
    return cases, outs, pending


@pytest.mark.parametrize(
    ("spec", "width", "slots"),
    [(SHIPPED, 16, [0]), (SHIPPED, 8, [2]), (SHIPPED, 2, [3, -1]), (UNEQUAL, 4, [1, -1, 0])],
    ids=str,
)
def test_outputs_are_those_of_the_recurrence(device, spec, width, slots):
    (case, _), (out, _), _ = verified(spec, width, slots, device)
    for index, slot in enumerate(slots):
        own = slice(index * width, (index + 1) * width)
        exact = run_sequence(*in_fp64((*(x[own] for x in case.inputs), case.weights, case.state)), slot, -1)
        assert error(out[own], exact) < 2**-8 if slot >= 0 else not out[own].any()


def test_without_clusters(device, before_hopper):
    test_outputs_are_those_of_the_recurrence(device, SHIPPED, 4, [1])


@pytest.mark.parametrize("spec", [SHIPPED, UNEQUAL], ids=str)
@pytest.mark.parametrize("counts", [(1, 4), (2, 3)], ids=str)
def test_accepting_leaves_both_states_as_plain_decoding_does(device, spec, counts):
    cases, _, pending = verified(spec, 4, [3, 0, 1], device)
    accepted, plain = (
        [Accepted(3, 0, counts[0]), Accepted(-1, 4, 0), Accepted(1, 8, counts[1])],
        [GdnState(*(x.clone() for x in c.state)) for c in cases],
    )
    states = [case.state for case in cases]
    gdn_accept(states, pools_of(states), pending, torch.tensor(accepted, dtype=torch.int32, device=device))
    for case, state in zip(cases, plain, strict=True):
        for slot, first, count in accepted:
            at = torch.tensor([slot], dtype=torch.int32, device=device)
            for row in range(first, first + count):
                inputs = [x[row : row + 1] for x in case.inputs]
                gdn_decode(*inputs, case.weights, state, at, at, torch.empty_like(inputs[3]))
        assert same_bits(case.state.conv, state.conv) and error(case.state.recurrent, state.recurrent) < 1e-6
        assert same_bits(case.state.recurrent[[0, 2]], state.recurrent[[0, 2]])
