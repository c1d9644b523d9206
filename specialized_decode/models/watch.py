"""Notices when a bound model is no longer what its graphs hold. Changed values need no notice: they are read in place."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from .binding import modules_of_step

_SETTINGS = ("num_hidden_layers", "is_causal", "layer_types", "sliding_window")


class Watch:
    """Runs before every call, so the walk over the modules is made once and each look is a few loops in C."""

    def __init__(self, host: nn.Module) -> None:
        modules = list(modules_of_step(host).values())
        tables: list[dict[Any, Any]] = [
            torch.nn.modules.module._global_forward_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        ]
        for module in modules:
            tables += [module._modules, module._parameters, module._buffers, module._forward_hooks, module._forward_pre_hooks]
        self._empty, self._filled = [table for table in tables if not table], [table for table in tables if table]
        self._attributes = [vars(module) for module in modules]
        self._dropouts = [vars(module) for module in modules if getattr(module, "attention_dropout", 0)]
        self._routers = [vars(module) for module in modules if "top_k" in vars(module)]
        self._classes = list({type(module) for module in modules})
        self._configs = [vars(module.config) for module in modules if hasattr(module, "embed_tokens")]
        self._members = self._current_members()  # held, so that no new object can take an old one's id
        self._tensors = [member for member in self._members if isinstance(member, Tensor) and torch._C._has_storage(member)]
        self._seen = self._look()

    def changed(self) -> bool:
        return any(self._empty) or self._look() != self._seen

    def _current_members(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(map(dict.values, self._filled)),
            *map(dict.get, self._attributes, itertools.repeat("forward")),
            *map(dict.get, self._dropouts, itertools.repeat("training")),
            *(router.get(name) for router in self._routers for name in ("top_k", "norm_topk_prob")),
            *(kind.forward for kind in self._classes),
            *(config.get(name) for config in self._configs for name in _SETTINGS),
        ]

    def _look(self) -> list[int]:
        return [*map(id, self._current_members()), *map(Tensor.data_ptr, self._tensors)]
