"""Compares our forward with vLLM's own, on one request with random scratch state.

A version of vLLM may compute something else under the names that we know. Each of our layers starts from
vLLM's own input, so that rounding does not add up, and only one layer's scratch state exists at a time.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...models.parts import Tactics
from ...ops.mixers import rows_of_host
from ...ops.projection import normed
from ..plugin import log_of
from . import caches
from .binding import Backbone
from .forward import Inputs, first_hidden

_TOLERANCE, _FP8_TOLERANCE = 0.05, 0.12  # of what a layer changes; vLLM's FP8 layers round their inputs too
_ROUNDING = 1 / 16  # of the residual stream counts as changed, for the rounding of the sums
_DRAWS = 8  # a near-tie among experts may spoil a draw for a layer
_POSITIONS = 37, 11, 23  # on each axis, as within an image


def check_against_vllm(
    backbone: Backbone, like: Inputs, context: Any, config: Any, width: int, tactics: Tactics
) -> None:
    """`like` and `context` are those of a graph, and the `tactics` are for `width` tokens."""
    least = defaultdict[str, float](lambda: float("inf"))
    tolerance = _TOLERANCE if config.quant_config is None else _FP8_TOLERANCE
    for seed in range(_DRAWS):
        for name, distance in _Draw(backbone, width, tactics, seed).distances(like, context, config).items():
            least[name] = min(least[name], distance)  # NaN leaves it as it is
        if max(least.values()) <= tolerance:
            log_of("vllm").debug("specialized-decode is within %.3f of vLLM's step", max(least.values()))
            return
    name = next(name for name, distance in least.items() if distance > tolerance)
    raise UnsupportedError(f"on scratch state, {name} is {least[name]:.0%} from vLLM's own")


class _Draw:
    def __init__(self, backbone: Backbone, width: int, tactics: Tactics, seed: int) -> None:
        self._backbone, self._width, self._tactics = backbone, width, tactics
        self._device = backbone.model.embedding.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._distances: dict[str, Tensor] = {}

    def distances(self, like: Inputs, context: Any, config: Any) -> dict[str, float]:
        from vllm.forward_context import get_forward_context, set_forward_context

        backbone, inputs = self._backbone, self._inputs(like)
        metadata = {
            name: self._metadata(holder, context.attn_metadata[name])
            for holder, name in ((each, caches.name_of(each)) for each in backbone.holders)
        }
        places = {
            caches.name_of(each): self._places(each) for each in backbone.holders if not caches.is_gdn(each)
        }
        with (
            set_forward_context(metadata, config, self._width, slot_mapping=places, skip_compiled=True),
            self._hooked(),
        ):
            self._context = get_forward_context()
            batch = caches.read_batch(backbone, self._context, inputs.positions, self._width)
            self._rows = rows_of_host(batch, backbone.rotary, backbone.model.spec)
            self._stream = first_hidden(backbone, inputs, self._rows, self._tactics)
            given = {"input_ids": None, "intermediate_tensors": None} | inputs.given()
            output = backbone.entry.forward(**given)
        theirs = output[0] if isinstance(output, tuple) else output
        self._note("the last norm's output", normed(self._stream, backbone.norm), theirs, theirs.norm())
        return dict(zip(self._distances, torch.stack([*self._distances.values()]).tolist(), strict=True))

    def _inputs(self, like: Inputs) -> Inputs:
        table, width = self._backbone.model.embedding, self._width
        vocabulary = self._backbone.stack.embed_tokens.org_vocab_size
        ids = torch.randint(vocabulary, (width,), generator=self._generator, device=self._device).int()
        positions = self._integers([range(first, first + width) for first in _POSITIONS], torch.int64)
        positions %= len(self._backbone.rotary.cos_sin)
        return Inputs(
            None if like.input_ids is None else ids,
            positions if like.positions.dim() == 2 else positions[0],
            None if like.inputs_embeds is None else table[ids],
            None if like.hidden_states is None else self._filled(table.new_empty(width, table.shape[1])),
        )

    def _places(self, holder: Any) -> Tensor:
        """The step's tokens are the first of block 1."""
        return holder.kv_cache.shape[2] + self._integers(range(self._width), torch.int64)

    def _metadata(self, holder: Any, like: Any) -> Any:
        """The request's earlier tokens fill block 2. All its drafts but the last have been accepted."""
        width = self._width
        starts = self._integers([0, width])
        changes: dict[str, Any] = {"num_actual_tokens": width}
        if not caches.is_gdn(holder):
            block = holder.kv_cache.shape[2]
            changes |= {
                "query_start_loc": starts,
                "seq_lens": self._integers([block + width]),
                "max_seq_len": block + width,
                "block_table": self._integers([[2, 1]]),
                "scheduler_metadata": None,
            }
        elif like.spec_sequence_masks is None:
            slots = self._integers([1])
            changes |= {"num_decodes": 1, "num_decode_tokens": 1}
            changes |= {"non_spec_query_start_loc": starts, "non_spec_state_indices_tensor": slots}
        else:
            changes |= {
                "num_spec_decodes": 1,
                "num_spec_decode_tokens": width,
                "spec_query_start_loc": starts,
                "spec_state_indices_tensor": self._integers(
                    [range(like.spec_state_indices_tensor.shape[1], 0, -1)]
                ),
                "spec_sequence_masks": self._integers([1], torch.bool),
                "num_accepted_tokens": self._integers([max(1, width - 1)]),
            }
        return dataclasses.replace(like, **changes)

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, (layer, holder) in enumerate(
                zip(self._backbone.stack.layers, self._backbone.holders, strict=True)
            ):
                stack.callback(setattr, holder, "kv_cache", holder.kv_cache)
                stack.enter_context(layer.register_forward_pre_hook(partial(self._before, holder)))
                stack.enter_context(layer.register_forward_hook(partial(self._after, index, holder.kv_cache)))
            yield

    def _before(self, holder: Any, *_: object) -> None:
        slots = getattr(
            self._context.attn_metadata[caches.name_of(holder)], "spec_state_indices_tensor", None
        )
        blocks = 1 + max(2, 0 if slots is None else slots.shape[1])
        pools = [self._filled(_pool_like(each, blocks)) for each in caches.pools_of(holder)]
        if caches.is_gdn(holder):
            pools[1] /= pools[1].shape[-1] ** 0.5  # or its decay would hide what a token writes
        self._old = tuple(_pool_like(each, blocks).copy_(each) for each in pools)
        holder.kv_cache = tuple(pools) if caches.is_gdn(holder) else pools[0]

    def _after(self, index: int, real_cache: Any, _: Any, __: Any, output: Any) -> None:
        """A layer of vLLM gives two terms of the stream, and one of transformers a batch of one."""
        holder, layer = self._backbone.holders[index], self._backbone.model.layers[index]
        pools, holder.kv_cache = caches.pools_of(holder), real_cache
        changes = [(new - old).norm() for new, old in zip(pools, self._old, strict=True)]
        state = caches.read_state(holder, self._old, layer.mixer, self._context, self._width)
        theirs = output[0] + output[1] if isinstance(output, tuple) else output[0]
        change = (theirs - self._stream).norm() + _ROUNDING * theirs.norm()
        self._note(
            f"the output of layer {index}",
            layer(self._stream, state, self._rows, self._tactics),
            theirs,
            change,
        )
        for number, compared in enumerate(zip(self._old, pools, changes, strict=True)):
            self._note(f"the {('cache', 'recurrent state')[number]} of layer {index}", *compared)
        self._stream = theirs

    def _note(self, name: str, ours: Tensor, theirs: Tensor, scale: Tensor) -> None:
        self._distances[name] = (ours - theirs).norm().float() / scale

    def _filled(self, tensor: Tensor) -> Tensor:
        return tensor.normal_(std=0.5, generator=self._generator)

    def _integers(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)


def _pool_like(pool: Tensor, blocks: int) -> Tensor:
    return pool.new_empty_strided((blocks, *pool.shape[1:]), pool.stride())
