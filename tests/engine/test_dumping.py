import gc
import json

import pytest
import torch
from torch import nn

import specialized_decode as sd
from specialized_decode.dump.records import Node
from specialized_decode.engine.blame import blame
from specialized_decode.tools.tracing import Activity, attach_times

from ..models import GPU, make_model
from ..tensors import random


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """Asks for dumps, and gives a function that reads those written so far."""
    monkeypatch.setenv("SPECIALIZED_DECODE_DUMP", str(folder := tmp_path / "my dumps"))
    capture_end = torch.cuda.CUDAGraph.capture_end
    yield lambda: [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert torch.cuda.CUDAGraph.capture_end is capture_end and not nn.modules.module._global_forward_hooks


class Peeks(nn.Module):
    def forward(self, x):
        return x * x.sum().item()


@pytest.mark.gpu
def test_our_own_step_is_dumped_and_the_planners_graphs_are_not(dumps):
    decoder = sd.Decoder(make_model(**GPU))
    decoder.step([decoder.open()], [1])
    (dump,) = dumps()
    nodes, tactics = (
        dump["nodes"],
        {module["name"]: module["tactics"][1] for module in sd.report(decoder).to_dict()["modules"]},
    )
    assert (nodes[0]["kernel"], nodes[-1]["kernel"]) == ("sd_embed", "sd_greedy_advance")
    assert [node["modules"] for node in nodes if node["kernel"] == "sd_gdn_decode"] == [
        [f"model.layers.{i}.linear_attn"] for i in (0, 2)
    ]
    for node in nodes:
        ours = {"sd_skinny": "Skinny", "sd_split_k": "SplitK", "sd_stream": "Stream"}.get(node["kernel"])
        assert not ours or (node["tactic"] == tactics[node["modules"][0]] and node["tactic"].startswith(ours))
        assert node["kernel"] != "sd_gdn_decode" or node["cluster"][0] == (
            3 if torch.cuda.get_device_capability()[0] >= 9 else 1
        )
        assert node["kind"] != "kernel" or 0 < node["registers"] < 256
    assert dump["stock"].keys() == {name for name, tactic in tactics.items() if tactic == "Stock"}
    assert [(edge["source"], edge["target"]) for edge in dump["edges"]] == [
        (i, i + 1) for i in range(len(nodes) - 1)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["around", "inside", "ours"])
def test_a_hosts_graph_is_read_back_whole(dumps, how):
    model = nn.Sequential(
        nn.Linear(64, 64, **GPU),
        nn.Linear(64, 64, **GPU),
        nn.Tanh(),
        nn.Linear(64, 60, **GPU),
        nn.Linear(60, 8, **GPU),
    )
    assert sd.route(model[0]) and sd.route(model[1])
    x, graph = random(1, 64, device="cuda"), torch.cuda.CUDAGraph()

    def step(x):
        return model(x).cos()

    step(x)
    if how == "ours":
        sd.capture(step, x)
    else:
        first, second = (sd.planned_step(), torch.cuda.graph(graph))[:: 1 if how == "around" else -1]
        gc.collect()  # of an earlier test's graph, which would break this capture
        with first, second:
            step(x)
    (dump,) = dumps()
    nodes = dump["nodes"]
    assert [(node["kernel"], node["modules"]) for node in nodes[:2]] == [
        ("sd_skinny", ["0"]),
        ("sd_skinny", ["1"]),
    ]
    assert (
        nodes[0]["tactic"].startswith("Skinny")
        and nodes[0]["shared_bytes"] > 1024
        and nodes[0]["block"][0] % 32 == 0
    )
    assert (
        "tanh" in nodes[2]["kernel"]
        and nodes[2]["modules"] == ["2"]
        and "cos" in nodes[-1]["kernel"]
        and not nodes[-1]["modules"]
    )
    assert [edge["programmatic"] for edge in dump["edges"][:2]] == [
        torch.cuda.get_device_capability()[0] >= 9,
        False,
    ]
    assert dump["stock"] == {"3": "it is not routed", "4": "its 60 input features are not a multiple of 8"}


@pytest.mark.gpu
def test_a_failed_capture_names_the_module_and_the_operation_and_leaves_no_dump(dumps):
    with pytest.warns(
        sd.SlowPathWarning,
        match=r"failed in 1\.0 \(Peeks\) at test_dumping\.py:\d+, `return x \* x\.sum\(\)\.item\(\)`",
    ):
        sd.capture(nn.Sequential(nn.Tanh(), nn.Sequential(Peeks())), random(2, device="cuda"))
    assert not dumps()


@pytest.mark.gpu
def test_a_folder_that_cannot_be_written_only_warns(dumps, tmp_path):
    (tmp_path / "my dumps").touch()
    with pytest.warns(sd.SlowPathWarning, match="cannot write dumps"):
        assert sd.capture(torch.neg, torch.ones(2, device="cuda")).captured


def test_blame_reads_the_traceback():
    with pytest.raises(RuntimeError) as caught:
        nn.Sequential(nn.Tanh(), nn.Sequential(Peeks()))(torch.ones(2, device="meta"))
    assert blame(caught.value).startswith(
        "in 1.0 (Peeks) at test_dumping.py:"
    ) and "`return x * x.sum().item()`" in blame(caught.value)


@pytest.mark.parametrize("copy", ["Memcpy DtoD (Device -> Device)", "memcpy32_post"])
def test_times_go_to_their_nodes_from_the_median_replay(copy):
    nodes = [Node("kernel", "a"), Node("empty"), Node("memcpy"), Node("kernel", "a")]
    names = ["a", copy, "a"]
    activities = [
        Activity(100 * run + i, 100 * run + i + us, name)
        for run, us in enumerate([9, 3, 5])
        for i, name in enumerate(names)
    ]
    assert [(node.start_us, node.end_us) for node in attach_times(nodes, activities[::-1], 3)] == [
        (0, 5),
        (None, None),
        (1, 6),
        (2, 7),
    ]
    with pytest.warns(sd.SlowPathWarning, match="2 nodes have no time: CUPTI saw 5 of 6 launches of a"):
        assert [node.end_us for node in attach_times(nodes, activities[1:], 3)] == [None, None, 5, None]
