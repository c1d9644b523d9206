"""The package fits beside each build of torch, and the cuda-bindings that it pins.

See also `make test-cuda12`.
"""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from specialized_decode import jit
from specialized_decode.jit import graphs
from specialized_decode.jit.bindings import driver
from specialized_decode.kernels import projection
from specialized_decode.tactics import Skinny

from ..kernels.test_projection import make
from ..tensors import random

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    "installed",
    [
        {"torch": "2.8.0", "triton": "3.4.0"},
        {"torch": "2.10.0", "triton": "3.6.0", "cuda-bindings": "12.9.4"},
        {"torch": "2.11.0+cu128", "triton": "3.6.0", "cuda-bindings": "12.9.4"},
        {"torch": "2.11.0+cu130", "triton": "3.6.0", "cuda-bindings": "13.0.3"},
        {"torch": "3.0.0", "triton": "4.0.0", "cuda-bindings": "14.0.0"},
    ],
    ids=lambda installed: installed["torch"],
)
def test_no_requirement_makes_pip_replace_a_torch_or_what_it_pins(installed):
    extras = (each for extra in PROJECT["optional-dependencies"].values() for each in extra)
    shared = [
        each for each in map(Requirement, [*PROJECT["dependencies"], *extras]) if each.name in installed
    ]
    assert shared and all(installed[each.name] in each.specifier for each in shared)


def test_the_installed_bindings_have_all_of_the_driver_api_that_is_used():
    sources = "".join(path.read_text() for path in Path(jit.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\bdriver\.((?:cu|CU)\w+)(?:\.((?:CU_|CUDA_)\w+))?", sources))
    assert len(used) > 20
    assert not [each for each in used if not hasattr(getattr(driver, each[0], None), each[1] or "__call__")]


@pytest.mark.gpu
def test_a_graphs_edges_are_read_with_their_kinds():
    x, weights = random(1, 64, device="cuda"), make((64,), 64, "cuda")

    def step():
        for _ in range(20):
            projection.project(x, weights, out, tactic=Skinny(8, 4, 2))
        out.add_(1)

    out = torch.empty_like(x)
    step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
        nodes, edges = graphs.read_graph(torch.cuda.current_stream())
    pdl = torch.cuda.get_device_capability(x.device) >= (9, 0)
    assert [node.kernel for node in nodes[:20]] == ["sd_skinny"] * 20
    assert [tuple(vars(edge).values()) for edge in edges] == [(i, i + 1, pdl and i < 19) for i in range(20)]
