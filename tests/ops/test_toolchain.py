"""Whatever the machine lacks, models stay stock with a reason that names the remedy."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from specialized_decode import jit
from specialized_decode.errors import ToolchainError, unsupported_reason
from specialized_decode.jit import bindings, compiler, driver, nvrtc
from specialized_decode.kernels import _triton, probe
from specialized_decode.ops import eligibility, toolchain
from specialized_decode.tools import doctor

from ..gpus import H100
from .lacking import use_everything

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(toolchain, "_verdicts", {})
    jit.nvrtc_version.cache_clear()
    yield
    jit.nvrtc_version.cache_clear()


def _raising(error):
    def fail(*_):
        raise error

    return fail


def _gpu_is(*capability):
    gpu = dataclasses.replace(H100, capability=capability)
    return lambda patch: patch.setattr(jit, "gpu_of", lambda device: gpu)


def _no_compiler(patch):
    patch.setenv("PATH", "")
    patch.delenv("CC", raising=False)


def _old_driver(patch):
    """The driver is given an image that it cannot load."""
    patch.setattr(driver, "cubin_of", lambda *_: bytes(64))
    patch.setattr(driver, "load", driver.load.__wrapped__)


# How each is brought about, and words of its remedy.
FOR_CUDA = {
    "no NVRTC": (
        lambda patch: patch.setattr(nvrtc, "_api", _raising(OSError("no libnvrtc"))),
        "include NVRTC",
    ),
    "half an NVRTC": (
        lambda patch: patch.setattr(nvrtc, "build", _raising(RuntimeError("no builtins"))),
        "include NVRTC",
    ),
    "an old NVRTC": (lambda patch: patch.setattr(nvrtc, "version", lambda: "12.6"), "CUDA 12.8 or later"),
    "an old torch": (lambda patch: patch.setitem(toolchain.OLDEST, "torch", (99, 0)), "install torch"),
    "no bindings": (lambda patch: patch.setattr(bindings, "IMPORT_FAULT", "gone"), "'cuda-bindings==1"),
    "an old GPU": (_gpu_is(7, 5), "Ampere or newer"),
    "an unknown GPU": (_gpu_is(99, 0), "does not know sm_990; install a torch built for a newer CUDA"),
}
FOR_TRITON = {
    "no C compiler": (_no_compiler, "install gcc"),
    "a CC that is absent": (lambda patch: patch.setenv("CC", "no-such-compiler"), "install gcc"),
    "a CC that fails": (lambda patch: patch.setenv("CC", "false"), "install gcc"),
    "no Python headers": (lambda patch: patch.setattr(toolchain, "sysconfig", _HEADERLESS), "python3-dev"),
    "no Triton": (lambda patch: patch.setattr(_triton, "IMPORT_FAULT", "gone"), "reinstall torch"),
    "an old Triton": (lambda patch: patch.setitem(toolchain.OLDEST, "triton", (99, 0)), "reinstall torch"),
}
_HEADERLESS = SimpleNamespace(get_default_scheme=sysconfig.get_default_scheme, get_path=lambda *_: "absent")
ON_A_GPU = FOR_CUDA | FOR_TRITON | {"an old driver": (_old_driver, "update the NVIDIA driver")}


def reasons():
    """The unsupported reasons of routing, and of our own step."""
    like = SimpleNamespace(device=CUDA, dtype=torch.bfloat16, is_cuda=True)
    return unsupported_reason(eligibility.check_device, CUDA), unsupported_reason(
        eligibility.check_placement, {}, like
    )


@pytest.mark.parametrize("lack", [None, *FOR_CUDA, *FOR_TRITON])
def test_each_lack_is_refused_with_its_remedy_and_routing_needs_no_triton(monkeypatch, lack):
    monkeypatch.setattr(jit, "gpu_of", lambda device: H100)
    monkeypatch.setattr(toolchain, "_check_launch", lambda *_: None)
    bring_about, remedy = (FOR_CUDA | FOR_TRITON).get(lack, (lambda patch: None, None))
    bring_about(monkeypatch)
    for_routing, for_our_step = reasons()
    assert remedy in for_our_step if lack else for_our_step is None
    assert for_routing == (for_our_step if lack in FOR_CUDA else None)


def test_a_cached_cubin_does_not_hide_an_nvrtc_that_fails(empty_cache, monkeypatch):
    compiler.cubin_of(probe.PROBE, "sm_90")
    FOR_CUDA["half an NVRTC"][0](monkeypatch)
    with pytest.raises(ToolchainError, match="no builtins"):
        toolchain.check_nvrtc("sm_90")


@pytest.mark.parametrize(("problem", "tries"), [(None, 1), ("an old driver", 1), ("out of memory", 2)])
def test_a_launch_is_tried_again_only_after_running_out_of_memory(monkeypatch, problem, tries):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    attempt = mock.Mock(side_effect=problem and ToolchainError(problem, "mend it"))
    found = {unsupported_reason(toolchain._check_launch, attempt, CUDA) for _ in range(2)}
    assert found == {"an old driver; mend it" if problem == "an old driver" else None}
    assert attempt.call_count == tries


def test_doctor_asks_for_the_same_versions_and_gives_the_same_remedy(monkeypatch):
    assert all(doctor._FLOORS[name] == toolchain.OLDEST[name] for name in ("torch", "triton"))
    FOR_CUDA["an old NVRTC"][0](monkeypatch)
    finding = next(each for each in doctor.examine() if each.check == "compile")
    assert (finding.status, finding.detail) == ("problem", "NVRTC 12.6 is older than 12.8")
    assert "CUDA 12.8 or later" in finding.advice


def in_a_new_process(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "CC"} | variables
    command = [sys.executable, "-m", "tests.ops.lacking", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_models_run_on_a_cpu_when_triton_and_cuda_bindings_cannot_be_imported():
    found = in_a_new_process("cpu", "triton", "cuda")
    assert found["paths"][:2] == ["references"] * 2
    assert "cuda-bindings cannot be imported" in found["doctor"]["compile"]


def assert_stock(found, remedy, *, routes):
    assert found["paths"] == ["stock"] * 4
    for call in ("generate stays stock", "each item is scored"):
        assert any(call in message and remedy in message for message in found["warnings"]), found["warnings"]
    assert found["plug-in"][-1] == "installed" if routes else remedy in found["plug-in"][-1]


@pytest.mark.gpu
@pytest.mark.parametrize("lack", ON_A_GPU)
def test_generate_score_and_the_plug_in_work_whatever_is_lacking(monkeypatch, lack):
    bring_about, remedy = ON_A_GPU[lack]
    bring_about(monkeypatch)
    assert_stock(use_everything("cuda"), remedy, routes=lack in FOR_TRITON)


@pytest.mark.gpu
def test_they_work_with_the_c_compiler_hidden_though_the_probes_kernel_is_cached(tmp_path):
    assert reasons() == (None, None)
    found = in_a_new_process("cuda", PATH=str(tmp_path))
    assert_stock(found, "install gcc", routes=True)
    assert list(found["doctor"]) == ["Triton kernels"] and "Install gcc" in found["doctor"]["Triton kernels"]


@pytest.mark.gpu
@pytest.mark.parametrize(("package", "remedy"), [("triton", "reinstall torch"), ("cuda", "'cuda-bindings==")])
def test_they_work_when_a_package_cannot_be_imported(package, remedy):
    assert_stock(in_a_new_process("cuda", package), remedy, routes=package == "triton")


@pytest.mark.gpu
def test_the_probe_launches_once_and_never_inside_a_capture(monkeypatch):
    writes, write = [], probe.write
    monkeypatch.setattr(probe, "write", lambda *args: writes.append(args) or write(*args))
    x, generator = torch.zeros(1, device=CUDA), torch.cuda.get_rng_state()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert reasons() == (None, None)
        x += 1
    graph.replay()
    assert not writes and x.item() == 1
    assert reasons() == reasons() == (None, None) and len(writes) == 1
    assert torch.equal(generator, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_a_full_gpu_is_not_remembered_as_a_fault(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(probe, "write", _raising(RuntimeError("loading failed with CUDA_ERROR_OUT_OF_MEMORY")))
        assert unsupported_reason(toolchain.check_cuda, CUDA) is None
    _old_driver(monkeypatch)
    with pytest.raises(ToolchainError, match="update the NVIDIA driver"):
        toolchain.check_cuda(CUDA)
