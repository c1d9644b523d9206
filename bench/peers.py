"""The peers' Triton kernels, run without installing them: vLLM's GDN decode step, and fla's chunked GDN.

`make peers` puts them into .peers, from the pinned wheels. They are loaded unchanged; vLLM's against stand-ins for the
few vLLM modules that they import.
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

VLLM, FLA = "0.35.0", "0.6.2"
FOLDER = Path(__file__).resolve().parents[1] / ".peers"
_FILES = (
    "vllm/model_executor/layers/mamba/ops/causal_conv1d.py",
    "vllm/third_party/flash_linear_attention/ops/fused_recurrent.py",
)


def fetch() -> None:
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", downloads, f"vllm=={VLLM}", f"fla-core=={FLA}"], check=True)
        FOLDER.mkdir(exist_ok=True)
        with zipfile.ZipFile(next(Path(downloads).glob("fla*.whl"))) as wheel:
            wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith("fla/")])
        with zipfile.ZipFile(next(Path(downloads).glob("vllm*.whl"))) as wheel:
            for name in _FILES:
                (FOLDER / Path(name).name).write_bytes(wheel.read(name))


class _Platform:
    """Answers truthfully, so that vLLM picks the tuning it has for this GPU."""

    def __init__(self, major: int, minor: int) -> None:
        self._capability = 10 * major + minor

    def is_cuda(self) -> bool:
        return True

    def is_cpu(self) -> bool:
        return False

    def is_arch_support_pdl(self) -> bool:
        return self._capability >= 90

    def is_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return self._capability == capability

    def is_device_capability_family(self, capability: int, device_id: int = 0) -> bool:
        return self._capability // 10 == capability // 10


@functools.cache
def gdn_kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The conv update and the recurrence."""
    import torch
    import triton
    import triton.language as tl

    stand_ins = {
        "vllm.platforms": SimpleNamespace(current_platform=_Platform(*torch.cuda.get_device_capability())),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=tl),
        "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0, PAD_SLOT_ID=-1),
        "vllm.op": SimpleNamespace(exp=tl.exp, log=tl.log),
    }

    def load(path: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"vllm.{path.stem}", path)
        if not path.exists() or spec is None or spec.loader is None:
            sys.exit(f"{path} is missing; run `make peers`")
        module = importlib.util.module_from_spec(spec)
        with mock.patch.dict(sys.modules, stand_ins):
            spec.loader.exec_module(module)
        return module

    conv, recurrent = (load(FOLDER / Path(name).name) for name in _FILES)
    return conv.causal_conv1d_update, recurrent.fused_recurrent_gated_delta_rule_packed_decode


@functools.cache
def chunked_gdn() -> Callable[..., Any]:
    if not (FOLDER / "fla").exists():
        sys.exit(f"{FOLDER / 'fla'} is missing; run `make peers`")
    sys.path.append(str(FOLDER))
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


if __name__ == "__main__":
    fetch()
