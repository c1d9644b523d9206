"""Our forward in the place of a stack's of vLLM: on its weights, its caches and its metadata."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...models.parts import Tactics
from ...operands import DecodeMetadata, HostBatch, State
from ...ops.drafting import mtp_input
from ...ops.mixers import rows_of_host
from ...ops.projection import normed
from .binding import Backbone


class Inputs(NamedTuple):
    """The arguments of a stack's `forward`."""

    input_ids: Tensor | None
    positions: Tensor
    inputs_embeds: Tensor | None = None
    hidden_states: Tensor | None = None  # the model's, for an MTP head

    def given(self) -> dict[str, Any]:
        return {name: each for name, each in self._asdict().items() if each is not None}


def forward(
    backbone: Backbone,
    inputs: Inputs,
    batch: HostBatch,
    states: list[State],
    tactics: Tactics,
    head: Callable[[Tensor], None] = lambda stream: None,
) -> Tensor | tuple[Tensor, list[Tensor]]:
    """The normed hidden states, and with them those of the layers that a drafter reads, if any.

    `head` is given the last layer's output.
    """
    model, tapped = backbone.model, getattr(backbone.stack, "aux_hidden_state_layers", ())
    rows, taps = rows_of_host(batch, backbone.rotary, model.spec), []

    def tap(index: int, hidden: Tensor) -> None:
        if index + 1 in tapped:
            taps.append(hidden.clone())

    tap(-1, hidden := first_hidden(backbone, inputs, rows, tactics))
    head(hidden := model.run_layers(hidden, states, rows, tactics, tap))
    hidden = normed(hidden, backbone.norm)
    return (hidden, taps) if taps else hidden


def first_hidden(backbone: Backbone, inputs: Inputs, rows: DecodeMetadata, tactics: Tactics) -> Tensor:
    """The first layer's input, in a tensor that may be overwritten.

    Its first launch releases the next only after its own wait, so the chain finds all earlier work finished.
    """
    tokens, table = None, inputs.inputs_embeds
    if table is None:
        assert inputs.input_ids is not None
        tokens, table = inputs.input_ids.int(), backbone.model.embedding
    if (mtp := backbone.mtp) is None:
        return table.clone() if tokens is None else backbone.model.embed(tokens)
    assert inputs.hidden_states is not None
    joined = mtp_input(tokens, table.contiguous(), inputs.hidden_states.contiguous(), None, rows, mtp.norms)
    return mtp.fc(joined, tactics)[0]
