import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import specialized_decode as sd
from specialized_decode.integrations.plugin.shapes import merged_shapes
from specialized_decode.tools.loading import load_config

ROOT = Path(__file__).parents[2]
POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]


@pytest.mark.parametrize("group", POINTS)
@pytest.mark.parametrize("value", ["", "0", "1"])
def test_an_entry_point_imports_nothing_without_the_variable_and_never_raises(group, value):
    """With it, the engine is blocked here, as if all its patch points had moved."""
    script = (
        "import json, pkgutil, sys; sys.modules.update(vllm=None, sglang=None);"
        f"pkgutil.resolve_name({POINTS[group]['specialized_decode']!r})(); print(json.dumps([*sys.modules]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"SPECIALIZED_DECODE": value},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stderr.count("leaves the model stock") == (value == "1")
    assert value == "1" or not {"torch", "triton", "transformers", "cuda", "numpy"} & set(
        json.loads(done.stdout)
    )


def test_the_merged_shapes_of_two_ranks_and_of_more_ranks_than_key_heads():
    def sizes(preset, *more):
        return [(shape.width, shape.inputs) for shape in merged_shapes(load_config(preset), *more)]

    assert sizes("qwen3.5-4b", "vllm", 2) == [
        *((6144, 2560), (32, 2560), (2560, 2048), (5120, 2560), (9216, 2560), (2560, 4608), (124160, 2560))
    ]
    assert (1536, 2048) in sizes("qwen3.5-35b-a3b", "vllm", 8) and (256, 2048) in sizes(
        "qwen3.5-35b-a3b", "sglang", 8
    )
    with pytest.raises(sd.InputError, match="16 GDN key heads cannot be divided among 3 ranks"):
        sizes("qwen3.5-4b", "vllm", 3)
