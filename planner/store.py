"""Measurements kept in the user's cache.

Each entry is a small plan in a file of its own, so writers never meet.
"""

import hashlib
from collections.abc import Iterable

import torch

from .. import jit
from .._files import read_cached, write_cached
from ..errors import PlanError, unsupported_reason
from ..formats import FORMATS
from ..kernels._triton import triton
from ..plan import Environment, Plan
from ..tactics import TACTICS, Shape


def _projection_digests() -> str:
    """`Environment.kernels` for this source."""
    files = {kind.kernel: jit.source_of(kind.kernel) for kind in TACTICS.values() if kind.kernel}
    files |= {kind.name: kind.header() for kind in FORMATS}
    return " ".join(f"{name}={jit.source_digest(file)[:8]}" for name, file in files.items())


def environment_of(device: torch.device) -> Environment:
    gpu = jit.gpu_of(device)
    return Environment(
        gpu=gpu.name,
        sms=gpu.sms,
        driver=jit.driver_version(),
        nvrtc=jit.nvrtc_version(),
        torch=str(torch.__version__),
        triton=triton.__version__,
        kernels=_projection_digests(),
    )


def check_covers(plan: Plan, shapes: Iterable[Shape], tokens: int, gpu: jit.Gpu) -> None:
    """Raises unless the plan has a tactic that can run for each shape."""
    for shape in shapes:
        if (choice := plan._choices.get((shape, tokens))) is None:
            hint = (
                "for another model, or without packed weights" if shape.packed_rows else "for another model"
            )
            raise PlanError(f"the plan has no {shape} projection at {tokens} tokens; was it made {hint}?")
        if reason := unsupported_reason(choice.tactic.check, shape, tokens, gpu):
            raise PlanError(f"the plan's {choice.tactic} cannot run {shape} at {tokens} tokens: {reason}")


class Store:
    """A key is any plain data with a stable repr. An entry that is damaged, stale or incomplete is a miss."""

    def __init__(self, environment: Environment, gpu: jit.Gpu) -> None:
        self.environment, self.gpu = environment, gpu

    def get(self, key: object, shapes: Iterable[Shape], tokens: int) -> Plan | None:
        try:
            plan = Plan._from_bytes(read_cached(self._name(key)) or b"")
            check_covers(plan, shapes, tokens, self.gpu)
        except PlanError:
            return None
        return plan if plan._environment == self.environment else None

    def put(self, key: object, plan: Plan) -> None:
        write_cached(self._name(key), plan._to_bytes())

    def _name(self, key: object) -> str:
        identity = repr((self.environment, self.gpu, key))
        return f"plans/{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
