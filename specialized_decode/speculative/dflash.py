"""DFlash: a few Qwen3 layers that draft a whole block in one pass, from the last token and mask tokens.

Their context is a projection of the model's residual stream after some of its layers, from which each has
keys and values of its own. DFlash2 adds a short convolution around each attention and feed-forward, and a
selector that picks a path through each row's likeliest tokens.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..dump.records import Stage
from ..engine.drafter import Cursor
from ..engine.steps import width_for
from ..matrices import Matrix
from ..models.model import Layer, Model
from ..models.parts import Dense, FusedLinear, Tactics
from ..operands import MAX_WIDTH, AttentionWeights, DecodeMetadata, DraftState, Norm, Pages, Projection
from ..ops import drafting
from ..ops.projection import normed
from ..ops.stages import stage
from ..spec import DrafterSpec


class Conv(NamedTuple):
    """The convolutions before and after a part of a layer."""

    norm: Norm
    dynamic: FusedLinear  # gives [2, taps, groups] for each row
    base: Tensor  # [2, taps, hidden]

    def before(self, hidden: Tensor, width: int, tactics: Tactics) -> tuple[Tensor, Tensor]:
        """The part's input, and the weights for `after`."""
        with stage(lambda _: Stage("draft conv", self.dynamic.modules)):
            (dynamic,) = self.dynamic(x := normed(hidden, self.norm), tactics)
            first, second = dynamic.unflatten(1, (2, self.base.shape[1], -1)).unbind(1)
            return drafting.block_conv(x, self.base[0], first, width), second

    def after(self, output: Tensor, dynamic: Tensor, width: int, residual: Tensor) -> Tensor:
        with stage(lambda _: Stage("draft conv", self.dynamic.modules)):
            return drafting.block_conv(output, self.base[1], dynamic, width, residual)


@dataclass(frozen=True)
class BlockLayer:
    """With `convs`, no norm and no residual sum is fused into the layer's projections."""

    layer: Layer
    convs: tuple[Conv, ...] = ()  # around its attention, and around its feed-forward

    def linears(self) -> list[FusedLinear]:
        return [*self.layer.linears(), *(each.dynamic for each in self.convs)]

    def __call__(self, hidden: Tensor, pages: Pages, rows: DecodeMetadata, tactics: Tactics) -> Tensor:
        layer, mlp = self.layer, self.layer.feed_forward
        if not self.convs:
            return layer(hidden, pages, rows, tactics)
        assert isinstance(mlp, Dense)
        x, dynamic = self.convs[0].before(hidden, rows.width, tactics)
        (x,) = layer.mixer_out(layer.mix(layer.mixer_in(x, tactics), pages, rows), tactics)
        hidden = self.convs[0].after(x, dynamic, rows.width, hidden)
        x, dynamic = self.convs[1].before(hidden, rows.width, tactics)
        (x,) = mlp.down(mlp.gate_up(x, tactics)[0], tactics)
        return self.convs[1].after(x, dynamic, rows.width, hidden)


class Selector(NamedTuple):
    """A token's score is its logit, plus a low-rank term of the row and of the token before."""

    projection: FusedLinear  # with the drafter's final norm
    predecessors: Tensor  # [vocabulary, rank]
    successors: Tensor
    candidates: int
    multiplier: float  # of the logits
    softcap: float  # 0 for none

    def select(self, logits: Tensor, features: Tensor, last: Tensor, out: Tensor) -> None:
        """`logits` and `features` are [sequences, depth, ...]; `out` is [depth, sequences]."""
        unary, tokens = logits.topk(min(self.candidates, logits.shape[2]), sorted=False)
        unary = unary.float() * self.multiplier
        unary = (unary / self.softcap).tanh() * self.softcap if self.softcap else unary
        before = torch.cat([last[:, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], dim=1)
        gated = self.predecessors[before].float() * features[:, :, None]
        # For each row, the best of its candidates after each of those of the row before.
        best = (unary[:, :, None] + gated @ self.successors[tokens].float().mT).argmax(3)
        path = [best[:, 0, :1]]
        for own in best.unbind(1)[1:]:
            path.append(own.gather(1, path[-1]))
        out.copy_(tokens.gather(2, torch.stack(path, dim=1))[..., 0].T)


@dataclass(frozen=True)
class DFlashWeights:
    spec: DrafterSpec
    block: int  # the tokens that it was trained on at once, the last real one among them
    mask_token: int
    embedding_scale: float
    fc: FusedLinear
    context: FusedLinear  # each layer's keys and values, one after another
    layers: tuple[BlockLayer, ...]
    norm: Norm
    selector: Selector | None = None


class DFlash:
    def __init__(self, weights: DFlashWeights, model: Model, lm_head: Matrix) -> None:
        """The model's embedding and LM head must be read, not called. `lm_head` may be a cheaper copy."""
        head = model.head
        assert isinstance(head, FusedLinear)
        self.name, self.spec = "DFlash2 drafter" if weights.selector else "DFlash drafter", weights.spec
        self.most = self.usual = min(weights.block, MAX_WIDTH) - 1
        self._weights, self._model = weights, model
        own = replace(head.projection, weights=(lm_head,), norm=weights.norm)
        self._lm_head = FusedLinear("draft LM head", head.modules, own)

    def draft_bytes(self, depth: int) -> int:
        return sum(site.projection.shape.weight_bytes for site in self._linears())

    def observing(self) -> Iterable[Projection]:
        return self._weights.fc.projection, self._weights.context.projection

    def drafting(self, sequences: int, depth: int) -> Iterable[tuple[Projection, int]]:
        return [(site.projection, sequences * width_for(depth + 1)) for site in self._linears()]

    def observe(
        self, tokens: Tensor, features: Tensor, rows: DecodeMetadata, state: DraftState, tactics: Tactics
    ) -> None:
        own = self._weights
        (entries,) = own.context(own.fc(features, tactics)[0], tactics)
        with stage(lambda _: Stage("draft cache")):
            for each, pages, both in zip(
                own.layers, state.pages, entries.chunk(len(own.layers), 1), strict=True
            ):
                (k, v), attention = both.chunk(2, 1), each.layer.mixer
                assert isinstance(attention, AttentionWeights)
                drafting.append(k, v, attention, pages, rows)

    def draft(self, cursor: Cursor, state: DraftState, tactics: Tactics, out: Tensor) -> None:
        own, block = self._weights, cursor.block
        with stage(lambda _: Stage("draft input")):
            drafting.spread(block, out.fill_(own.mask_token))
            tokens, slots, positions = block.rows
            # A row guesses its own token, which the model chooses at the position before.
            guesses = replace(cursor, tokens=tokens, rows=DecodeMetadata(slots, (positions - 1).relu_()))
        hidden, rows = self._model.embed(tokens), DecodeMetadata(slots, positions, block.width)
        hidden = hidden if own.embedding_scale == 1 else hidden * own.embedding_scale
        for layer, pages in zip(own.layers, state.pages, strict=True):
            hidden = layer(hidden, pages, rows, tactics)

        def drafted(each_row: Tensor) -> Tensor:
            return each_row.unflatten(0, (-1, block.width))[:, 1 : 1 + len(out)]

        with stage(lambda _: Stage("draft choice")):
            if own.selector:
                logits, features = (
                    site(hidden, tactics)[0] for site in (self._lm_head, own.selector.projection)
                )
                own.selector.select(drafted(logits), drafted(features), cursor.tokens, out)
            else:
                guesses.advance(self._lm_head, hidden, tactics, torch.empty_like(tokens))
                out.copy_(drafted(tokens).T)

    def _linears(self) -> Iterator[FusedLinear]:
        for layer in self._weights.layers:
            yield from layer.linears()
        yield self._lm_head
        if self._weights.selector:
            yield self._weights.selector.projection
