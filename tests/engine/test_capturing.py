import pytest
import torch
from torch import nn

import specialized_decode as sd

from ..models import GPU
from ..tensors import NAN, error, random, same_bits


def test_cpu_inputs_run_eagerly_and_say_so():
    with pytest.warns(sd.SlowPathWarning, match="runs eagerly"):
        graph = sd.capture(torch.neg, torch.ones(2))
    assert not graph.captured and graph(torch.ones(3)).tolist() == [-1] * 3


@pytest.mark.gpu
def test_capturing_runs_nothing():
    state, x, seen = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda"), []

    def step(x):
        seen.append(sd.planned())
        return state.add_(x) + torch.rand(4, device="cuda")

    torch.manual_seed(3)
    expected, after = torch.rand(4, device="cuda") + 1, torch.rand(4, device="cuda")
    torch.manual_seed(3)
    graph = sd.capture(step, x)
    assert graph.captured and seen == [True] and not state.any()
    assert (
        same_bits(graph(x), expected)
        and same_bits(torch.rand(4, device="cuda"), after)
        and (state == 1).all()
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "breaks", [lambda x: x.sum().item(), lambda x: torch.cuda.current_stream().synchronize() or 2.0]
)
def test_a_failed_capture_warns_once_and_leaves_torch_working(breaks):
    x, stream = torch.ones(2, device="cuda"), torch.cuda.current_stream()
    torch.manual_seed(3)
    expected = torch.rand(4, device="cuda")
    torch.manual_seed(3)
    with pytest.warns(sd.SlowPathWarning, match="capture failed") as caught:
        graph = sd.capture(lambda x: (x + 1) * breaks(x), x)
        assert graph(x).tolist() == graph(x).tolist() == [4, 4]
    assert len(caught) == 1 and not graph.captured and not sd.planned()
    assert torch.cuda.current_stream() == stream and same_bits(torch.rand(4, device="cuda"), expected)
    torch.cuda.empty_cache()
    later = sd.capture(torch.neg, x)
    assert later.captured and later(x + 1).tolist() == [-2, -2]


@pytest.mark.gpu
def test_replays_follow_their_inputs_and_keep_their_outputs(launches):
    model = nn.Sequential(nn.Linear(256, 512, **GPU), nn.SiLU(), nn.Linear(512, 64, **GPU))
    assert sd.route(model[0]) and sd.route(model[2])
    inputs, kept = random(5, 2, 256, device="cuda"), []
    launches.clear()
    graph = sd.capture(lambda x: {"logits": model(x)}, inputs[0])
    for x, stream in zip(
        inputs, [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(4))], strict=True
    ):
        graph._graph.output["logits"].fill_(NAN)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            kept.append(graph(x)["logits"])
        torch.cuda.synchronize()
    assert launches["skinny"] == 2 and all(
        error(out, model(x)) < 1e-2 for out, x in zip(kept, inputs, strict=True)
    )


@pytest.mark.gpu
def test_an_input_changed_in_place_is_changed_for_the_caller():
    x = torch.zeros(2, device="cuda")
    graph = sd.capture(lambda x, step: x.data.add_(step) * 2, x, 3)
    assert [graph(x, 3).tolist() for _ in "ab"] == [[6, 6], [12, 12]] and x.tolist() == [6, 6]
    for inputs, message in [((x[:1], 3), r"input 0 is .*\[1\]"), ((x, 4), "input 1 is 4"), ((x,), "as many")]:
        with pytest.raises(sd.InputError, match=message):
            graph(*inputs)
