"""A drop-in accelerator for low-latency LLM decoding on NVIDIA GPUs.

The names in `__all__` are the public interface; submodules are private. Importing this loads nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    CapacityError,
    Error,
    InputError,
    KernelError,
    PlanError,
    SamplingError,
    SlowPathWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from .api.accelerate import accelerate, restore
    from .api.capture import capture
    from .api.decoder import Decoder
    from .api.harness import harness_model
    from .api.load import load
    from .api.planning import make_plan
    from .api.report import report
    from .api.roofline import roofline
    from .api.route import route
    from .api.scheduler import Scheduler
    from .api.scoring import loglikelihood, score
    from .engine.planned import planned_step
    from .engine.routing import planned
    from .ops.host_gdn import gdn_decode
    from .plan import Plan
    from .sampling_params import SamplingParams

__version__ = "0.1.0"

__all__ = [
    "CapacityError",
    "Decoder",
    "Error",
    "InputError",
    "KernelError",
    "Plan",
    "PlanError",
    "SamplingError",
    "SamplingParams",
    "Scheduler",
    "SlowPathWarning",
    "UnsupportedError",
    "accelerate",
    "capture",
    "gdn_decode",
    "harness_model",
    "load",
    "loglikelihood",
    "make_plan",
    "planned",
    "planned_step",
    "report",
    "restore",
    "roofline",
    "route",
    "score",
]

_HOMES = {
    "Decoder": "api.decoder",
    "Plan": "plan",
    "SamplingParams": "sampling_params",
    "Scheduler": "api.scheduler",
    "accelerate": "api.accelerate",
    "capture": "api.capture",
    "gdn_decode": "ops.host_gdn",
    "harness_model": "api.harness",
    "load": "api.load",
    "loglikelihood": "api.scoring",
    "make_plan": "api.planning",
    "planned": "engine.routing",
    "planned_step": "engine.planned",
    "report": "api.report",
    "restore": "api.accelerate",
    "roofline": "api.roofline",
    "route": "api.route",
    "score": "api.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
