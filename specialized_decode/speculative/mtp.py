"""The multi-token prediction (MTP) head of Qwen3.5 and Qwen3-Next: one attention layer, run once a draft.

Its input joins a token with the model's state before that token. It stands at the token's position, one later
than in training, which rotary attention cannot tell. Position 0 has no state before it, and is never seen.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from ..dump.records import Stage
from ..engine.drafter import Cursor
from ..matrices import Matrix
from ..models.model import Layer, Model
from ..models.parts import Experts, FusedLinear, Tactics
from ..operands import MAX_WIDTH, AttentionWeights, DecodeMetadata, DraftState, MtpNorms, Projection
from ..ops import drafting
from ..ops.experts import expert_bytes
from ..ops.stages import stage
from ..spec import AttentionSpec, DrafterSpec


@dataclass(frozen=True)
class MtpWeights:
    spec: AttentionSpec
    norms: MtpNorms  # with the head's own final norm
    fc: FusedLinear
    layer: Layer  # its rotary frequencies are the model's, and are filled in when it is bound


class MtpHead:
    name = "MTP head"
    most, usual = MAX_WIDTH - 1, 7

    def __init__(self, weights: MtpWeights, model: Model, lm_head: Matrix) -> None:
        """The model's embedding and LM head must be read, not called. `lm_head` may be a cheaper copy."""
        head, qkv, attention = model.head, weights.layer.mixer_in, weights.layer.mixer
        assert isinstance(head, FusedLinear) and head.projection.norm and model.rope
        assert isinstance(qkv, FusedLinear) and isinstance(attention, AttentionWeights)
        self.spec = DrafterSpec((weights.spec,), model.spec.hidden)
        self._embedding, self._fc = model.embedding, weights.fc
        self._after_own, self._after_model = weights.norms, weights.norms._replace(final=head.projection.norm)
        self._attention = replace(
            attention, frequencies=model.rope.frequencies, rotary_scale=model.rope.scale, first_seen=1
        )
        self._layer = replace(weights.layer, mixer=self._attention)
        keys = replace(qkv.projection, weights=qkv.projection.weights[1:], biases=(None, None))
        self._keys = FusedLinear("draft keys", qkv.modules[1:], keys)
        own = replace(head.projection, weights=(lm_head,), norm=weights.norms.final)
        self._lm_head = FusedLinear("draft LM head", head.modules, own)

    def draft_bytes(self, depth: int) -> int:
        part = self._layer.feed_forward
        experts = expert_bytes(part.weights, 1) if isinstance(part, Experts) else 0
        return depth * (experts + sum(each.shape.weight_bytes for each, _ in self.drafting(1, depth)))

    def observing(self) -> Iterable[Projection]:
        return self._fc.projection, self._keys.projection

    def drafting(self, sequences: int, depth: int) -> Iterable[tuple[Projection, int]]:
        return [(site.projection, sequences) for site in (self._fc, *self._layer.linears(), self._lm_head)]

    def observe(
        self, tokens: Tensor, features: Tensor, rows: DecodeMetadata, state: DraftState, tactics: Tactics
    ) -> None:
        with stage(lambda _: Stage("draft input", ("mtp",))):
            joined = drafting.mtp_input(
                tokens, self._embedding, features, state.recent, rows, self._after_model
            )
            drafting.remember(features, state.recent, rows)
        k, v = self._keys(self._fc(joined, tactics)[0], tactics)
        with stage(lambda _: Stage("draft cache", (self._layer.mixer_module,))):
            drafting.append(k, v, self._attention, state.pages[0], rows)

    def draft(self, cursor: Cursor, state: DraftState, tactics: Tactics, out: Tensor) -> None:
        hidden = None
        for each in out:
            recent, norms = (state.recent, self._after_model) if hidden is None else (None, self._after_own)
            with stage(lambda _: Stage("draft input", ("mtp",))):
                joined = drafting.mtp_input(
                    cursor.tokens, self._embedding, hidden, recent, cursor.rows, norms
                )
            hidden = self._layer(self._fc(joined, tactics)[0], state.pages[0], cursor.rows, tactics)
            cursor.advance(self._lm_head, hidden, tactics, each)
