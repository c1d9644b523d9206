"""Turns a call that transformers has prepared into a request to the scheduler."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...operands import ROUND_STOPS
from ...sampling_params import SamplingParams
from ...scheduler.request import Request, Sequence
from .choosing import Choosing, keep_rows_apart
from .fallback.batch import FallbackBatch
from .own_batch import OwnBatch


@dataclass
class Prepared:
    """What transformers hands to a decoding loop."""

    model: Any
    ids: Tensor
    inputs: dict[str, Any]
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    @property
    def kept(self) -> list[str]:
        """The outputs that are wanted of each step."""
        outputs = ("scores", "logits") if self.config.return_dict_in_generate else ()
        return [name for name in outputs if getattr(self.config, f"output_{name}")]


def in_python_reason(call: Prepared, batch: OwnBatch | FallbackBatch) -> str | None:
    """Why all processors must run in Python, between the steps."""
    if call.kept:
        return f"output_{call.kept[0]}"
    # A finished row's padding goes into the cache too, and may reach the other rows.
    if len(call.ids) > 1 and any(hasattr(each, "eos_token_id") for each in call.criteria):
        if batch.prompt.hands_back:
            return "stop tokens in a batch whose cache is handed back"
        if batch.rows_interact:
            return "stop tokens in a batch that a hook or a module sees whole"
    return None


def request_of(
    call: Prepared,
    batch: OwnBatch | FallbackBatch,
    choosing: Choosing,
    params: list[SamplingParams],
    *,
    supervised: bool,
) -> Request:
    """`params` are for each row. A call is `supervised` if it has code of the caller's own."""
    in_python, rows, hands_back = choosing.processors is not None, call.ids.tolist(), batch.prompt.hands_back
    if in_python:  # the owner chooses, and also says which tokens end a row
        params = [SamplingParams(choosing.params.max_new_tokens, 0, stop_token_ids=())] * len(rows)
    each_row = zip(batch.prompts(rows), params, rows, choosing.ignored or [0] * len(rows), strict=True)
    sequences = [
        Sequence(tokens, own, ids[ignored:], origin) for (tokens, origin), own, ids, ignored in each_row
    ]
    if in_python or batch.runs_users_code:
        lookahead: float = 1
    else:
        lookahead = 2 if supervised or choosing.criteria else math.inf
    may_stop = bool(choosing.params.stop_token_ids or choosing.criteria)
    # A finished row leaves, unless its logits, its cache or its further tokens can reach the result.
    shows_rows = in_python and bool(call.kept or hands_back or not keep_rows_apart(call.processors))
    # A round ends a sequence at its stop token by itself, but no later step takes back a round.
    stops_late = bool(choosing.criteria) or len(choosing.params.stop_token_ids or ()) > ROUND_STOPS
    return Request(
        sequences=sequences,
        binding=batch.binding,
        lookahead=lookahead,
        owner_chooses=in_python,
        reversible=lookahead > 1 and (supervised or (hands_back and may_stop)),
        takes_back=lookahead == 1 or supervised or (hands_back and stops_late),
        keeps_state=lookahead < math.inf or hands_back,
        keeps_rows=batch.keeps_rows or shows_rows,
        keeps_pages=batch.keeps_pages,
        exclusive=batch.keeps_rows,
        runs_owners_code=batch.rows_interact,
        restore=batch.restorer(),
    )
