"""The peers' Triton kernels, run without installing them: vLLM's GDN decode step and experts, SGLang's
recurrence, and fla's chunked GDN.

`make peers` puts them into .peers, from the pinned wheels. They are loaded unchanged; the engines' against
stand-ins for the few modules that they import.
"""

import functools
import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

VLLM, SGLANG, FLA = "0.35.0", "1.0.1", "0.6.2"
FOLDER = Path(__file__).resolve().parents[1] / ".peers"
_GDN = (
    "vllm/model_executor/layers/mamba/ops/causal_conv1d.py",
    "vllm/third_party/flash_linear_attention/ops/fused_recurrent.py",
)
_SGLANG_FLA = "sglang/kernels/ops/attention/fla"
_EXPERTS = "vllm/model_executor/layers/fused_moe"
# vLLM's tuned BF16 tiles for 256 experts of width 512. It has none for the H200, so that GPU's are those of
# the nearest shape.
TILES = {
    "H100's tiles": "configs/E=256,N=512,device_name=NVIDIA_H100_80GB_HBM3.json",
    "H200's tiles for 512 experts": "configs/E=512,N=512,device_name=NVIDIA_H200.json",
}


def fetch() -> None:
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run(
            [*pip, "--dest", downloads, f"vllm=={VLLM}", f"sglang=={SGLANG}", f"fla-core=={FLA}"], check=True
        )
        (FOLDER / "configs").mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(next(Path(downloads).glob("fla*.whl"))) as wheel:
            wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith("fla/")])
        with zipfile.ZipFile(next(Path(downloads).glob("sglang*.whl"))) as wheel:
            (FOLDER / "sglang_recurrent.py").write_bytes(wheel.read(f"{_SGLANG_FLA}/fused_recurrent.py"))
        with zipfile.ZipFile(next(Path(downloads).glob("vllm*.whl"))) as wheel:
            for name in _GDN:
                (FOLDER / Path(name).name).write_bytes(wheel.read(name))
            for name in ("fused_moe.py", *TILES.values()):
                (FOLDER / name).write_bytes(wheel.read(f"{_EXPERTS}/{name}"))


class _Platform:
    """Answers truthfully, so that vLLM picks the tuning it has for this GPU."""

    def __init__(self, major: int, minor: int) -> None:
        self._capability = 10 * major + minor

    def is_cuda(self) -> bool:
        return True

    def is_cpu(self) -> bool:
        return False

    def is_rocm(self) -> bool:
        return False

    def is_arch_support_pdl(self) -> bool:
        return self._capability >= 90

    def is_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return self._capability == capability

    def is_device_capability_family(self, capability: int, device_id: int = 0) -> bool:
        return self._capability // 10 == capability // 10


def fetched(name: str) -> Path:
    if not (path := FOLDER / name).exists():
        sys.exit(f"{path} is missing; run `make peers`")
    return path


def _load(name: str, stand_ins: dict[str, Any]) -> ModuleType:
    import torch
    import triton
    import triton.language as tl

    common = {
        "vllm.platforms": SimpleNamespace(current_platform=_Platform(*torch.cuda.get_device_capability())),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=tl),
    }
    spec = importlib.util.spec_from_file_location(f"vllm.{Path(name).stem}", fetched(name))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, common | stand_ins):
        spec.loader.exec_module(module)
    return module


@functools.cache
def gdn_kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The conv update and the recurrence."""
    import triton.language as tl

    stand_ins = {
        "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0, PAD_SLOT_ID=-1),
        "vllm.op": SimpleNamespace(exp=tl.exp, log=tl.log),
    }
    conv, recurrent = (_load(Path(name).name, stand_ins) for name in _GDN)
    return conv.causal_conv1d_update, recurrent.fused_recurrent_gated_delta_rule_packed_decode


@functools.cache
def sglang_recurrence() -> Callable[..., Any]:
    import triton.language as tl

    package = _SGLANG_FLA.replace("/", ".")
    stand_ins = {
        f"{package}.op": SimpleNamespace(exp=tl.exp),
        f"{package}.utils": mock.MagicMock(),  # the packed decode uses none of it
        "sglang.srt.utils": SimpleNamespace(is_cuda=lambda: True),
    }
    return _load("sglang_recurrent.py", stand_ins).fused_recurrent_gated_delta_rule_packed_decode


@functools.cache
def fused_moe() -> ModuleType:
    """vLLM's module, with its environment variables unset.

    Only the Triton launcher and the choice of tiles work.
    """
    import torch

    package = _EXPERTS.replace("/", ".")
    unused = (
        *(f"{package}.{name}" for name in ("activation", "config", "modular_kernel", "moe_align_block_size")),
        "vllm.logger",
        "vllm.model_executor.determinism.batch_invariant_configs",
        "vllm.triton_utils.allocation",
        "vllm.utils.math_utils",
        "vllm.utils.torch_utils",
    )
    envs = SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None)
    device = torch.cuda.get_device_name().replace(" ", "_")
    stand_ins = {
        **{name: mock.MagicMock() for name in unused},
        "vllm": mock.Mock(envs=envs),
        "vllm.envs": envs,
        "vllm.utils.platform_utils": SimpleNamespace(get_device_name_as_file_name=lambda: device),
        f"{package}.utils": mock.Mock(
            resolve_moe_use_td=lambda: False, warn_if_moe_use_td_ineffective=lambda *_, **__: None
        ),
    }
    return _load("fused_moe.py", stand_ins)


@functools.cache
def chunked_gdn() -> Callable[..., Any]:
    sys.path.append(str(fetched("fla").parent))
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


def _is_current() -> bool:
    """Every file is there, and is newer than the pins above."""
    names = (
        "fla/__init__.py",
        *(Path(name).name for name in _GDN),
        "sglang_recurrent.py",
        "fused_moe.py",
        *TILES.values(),
    )
    files = [FOLDER / name for name in names]
    return all(file.exists() and file.stat().st_mtime >= Path(__file__).stat().st_mtime for file in files)


if __name__ == "__main__" and not _is_current():
    fetch()
