"""An edit to csrc voids only the cubins and plans that are made from the edited file."""

import dataclasses
import shutil

import pytest

from specialized_decode.jit import compiler
from specialized_decode.kernels import tokens
from specialized_decode.kernels.projection import kernel_for
from specialized_decode.plan import Choice, Plan
from specialized_decode.planner.store import _projection_digests
from specialized_decode.tactics import Packed, Skinny, SplitK, Stock, Stream

from ..kernels.test_projection import make
from .plans import ENVIRONMENT, SHAPE, make_up

TACTICS = {
    "skinny": Skinny(8, 4, 2),
    "packed": Packed(8, 4, 2),
    "split_k": SplitK(16, 1, 4, 1, 2),
    "stream": Stream(16, 1, 1, 1, 1, 2, 2),
}
each_edit = pytest.mark.parametrize(
    ("file", "voided"),
    [
        ("sampling/sample.cu", set()),
        ("gdn/gdn.cuh", set()),
        ("gemm/skinny.cu", {"skinny", "packed"}),
        ("gemm/pipeline.cuh", {"stream"}),
        ("formats/packing.cuh", {"packed"}),
        ("formats/bf16.cuh", {"skinny", "split_k", "stream"}),
        ("common/ptx.cuh", {*TACTICS, "embed"}),
    ],
)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a file in a copy of csrc, as between two processes."""
    folder = shutil.copytree(compiler.source_folder(), tmp_path / "csrc")

    def edit(name):
        (folder / name).write_text((folder / name).read_text() + "// edited\n")
        compiler.source_digest.cache_clear()

    monkeypatch.setattr(compiler, "source_folder", lambda: folder)
    yield edit
    compiler.source_digest.cache_clear()


def environment():
    return dataclasses.replace(ENVIRONMENT, kernels=_projection_digests())


@each_edit
def test_a_cubin_is_keyed_by_its_own_includes(edit, file, voided):
    kernels = {name: kernel_for(make((16,), 64, "cpu"), 1, tactic) for name, tactic in TACTICS.items()}
    kernels["embed"] = tokens.EMBED
    before = {name: compiler._name(kernel, "sm_90") for name, kernel in kernels.items()}
    edit(file)
    assert {name for name in kernels if compiler._name(kernels[name], "sm_90") != before[name]} == voided


@each_edit
def test_a_plan_depends_on_the_source_of_its_own_tactics(edit, file, voided):
    tactics = TACTICS | {"stock": Stock()}
    plans = {name: Plan(environment(), [Choice(SHAPE, 1, tactic, ())]) for name, tactic in tactics.items()}
    edit(file)
    assert {name for name, plan in plans.items() if plan._differences(environment())} == voided - {"embed"}


def test_a_plan_with_one_digest_for_all_the_source_is_from_other_source():
    assert make_up()._differences(environment()) == ["the kernels' source has changed: bf16, skinny"]
