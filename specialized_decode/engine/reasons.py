"""The wording of the reasons that several entry points give."""

from collections.abc import Mapping

from ..models.model import Calls
from ..models.reading import WHOLE

ON_CPU = "the model is not on a GPU, so it runs on plain torch operations, with no speed-up"
UNDER_AUTOCAST = "autocast is on, and would change what the model's own modules compute"


def first_of(reasons: Mapping[str, str]) -> str:
    name, reason = next(iter(reasons.items()))
    more = f" (and {len(reasons) - 1} more; see specialized_decode.report)" if len(reasons) > 1 else ""
    return (reason if name == WHOLE else f"{name}: {reason}") + more


def called_message(calls: Calls) -> str:
    return f"the step calls what it cannot read: {first_of(calls.reasons)}"
