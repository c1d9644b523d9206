"""A drop-in accelerator for low-latency LLM decoding on NVIDIA GPUs.

The names in `__all__` are the public interface; submodules are private. Importing this loads nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CapacityError, Error, InputError, KernelError, PlanError, SamplingError, SlowPathWarning, UnsupportedError

if TYPE_CHECKING:
    from .hosts.decoder import Decoder
    from .hosts.reporting import report
    from .hosts.roofline import roofline
    from .hosts.routing import route
    from .hosts.scoring import loglikelihood, score
    from .hosts.transformers import accelerate, restore
    from .ops.host_gdn import gdn_decode
    from .plan import Plan
    from .planner.making import make_plan
    from .runtime.capturing import capture
    from .runtime.planned import planned_step
    from .runtime.routing import planned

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
    "SlowPathWarning",
    "UnsupportedError",
    "accelerate",
    "capture",
    "gdn_decode",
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
    "Decoder": "hosts.decoder",
    "Plan": "plan",
    "accelerate": "hosts.transformers",
    "capture": "runtime.capturing",
    "gdn_decode": "ops.host_gdn",
    "loglikelihood": "hosts.scoring",
    "make_plan": "planner.making",
    "planned": "runtime.routing",
    "planned_step": "runtime.planned",
    "report": "hosts.reporting",
    "restore": "hosts.transformers",
    "roofline": "hosts.roofline",
    "route": "hosts.routing",
    "score": "hosts.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
