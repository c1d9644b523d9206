import pytest
import torch

import specialized_decode as sd

from ..kernels.gdn_cases import UNEQUAL, make_case, with_transformers
from ..tensors import error, same_bits


def arguments(case, layout="vk"):
    (qkv, a, b, z), weights = case.inputs, case.weights
    return {
        "qkv": qkv,
        "a": a,
        "b": b,
        "a_log": weights.a_log,
        "dt_bias": weights.dt_bias,
        "state": case.state.recurrent if layout == "vk" else case.state.recurrent.mT,
        "layout": layout,
        "slots": torch.tensor([2, -1], device=qkv.device),
        "conv_state": case.state.conv,
        "conv_weight": weights.conv_weight[:, None],
        "conv_bias": weights.conv_bias,
        "z": z.unflatten(1, (6, 48)),
        "norm_weight": weights.norm.weight,
    }


@pytest.mark.parametrize(("layout", "history"), [("vk", 3), ("kv", 4)])
def test_either_hosts_layout_gives_transformers_answer(place, launches, layout, history):
    case = make_case(UNEQUAL, 2, **place, key_major=layout == "kv", history=history)
    expected, expected_state = with_transformers([x[:1] for x in case.inputs], case.weights, case.state, 2)
    out = sd.gdn_decode(**arguments(case, layout))
    bound = 2e-2 if out.is_cuda else 1e-5
    assert out.shape == (2, 6, 48) and not out[1].any() and launches["gdn_decode"] == out.is_cuda
    assert (
        error(out[0].flatten(), expected[0]) < bound
        and error(case.state.recurrent[2], expected_state) < bound
    )
    assert same_bits(case.state.conv[2, :, -1], case.inputs[0][0])


def test_no_rows(place):
    given = arguments(make_case(UNEQUAL, 0, **place))
    assert sd.gdn_decode(**given | {"slots": given["slots"][:0]}).shape == (0, 6, 48)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("layout", lambda _: "KV", "layout must be"),
        ("qkv", lambda x: x[:, :-8], "columns do not fit"),
        ("a", lambda x: x[:1], r"a must have the shape \[2, 6\]"),
        ("b", lambda x: x.half(), "b must be bfloat16"),
        ("state", lambda x: x.half(), "state must be bfloat16 or float32"),
        ("state", lambda x: x.repeat(1, 1, 1, 2)[..., ::2], "must be contiguous"),
        ("slots", lambda x: x.float(), "slots must be int32 or int64"),
        ("slots", lambda x: x.tolist(), "slots must be a tensor"),
        ("a_log", lambda x: x.to("meta"), "a_log is on meta"),
        ("conv_state", lambda _: None, "both conv_state and conv_weight"),
        ("conv_state", lambda x: x[..., :2], "last 3 or 4 inputs"),
        ("first_slot", lambda _: -1, "first_slot must be"),
        ("out", lambda _: torch.empty(2, 288), r"out must have the shape \[2, 6, 48\]"),
        ("out", lambda _: torch.empty(6, 48, dtype=torch.bfloat16).expand(2, -1, -1), "memory of its own"),
        ("z", lambda _: None, "both z and norm_weight"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(name, change, message):
    case = make_case(UNEQUAL, 2, "cpu")
    given, before = arguments(case), [pool.clone() for pool in case.state]
    with pytest.raises(sd.InputError, match=message):
        sd.gdn_decode(**given | {name: change(given.get(name))})
    assert all(map(same_bits, case.state, before))
