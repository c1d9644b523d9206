"""Lets transformers' `save_pretrained` write a loaded model in the layout of its checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import InputError, UnsupportedError
from ..formats import Int4
from ..matrices import QuantizedMatrix
from ..models.quantized.modules import QuantizedExperts, QuantizedLinear
from .layouts import EIGHTS, Origin
from .reading import group_index
from .schemes import read_schemes
from .shards import Header
from .survey import EXPERT_ROLES


class Saver(HfQuantizer):  # type: ignore[misc]
    """A model's `hf_quantizer`, which `save_pretrained` asks for the tensors to write."""

    def __init__(self, described: Mapping[str, Any], unused: Mapping[str, Tensor]) -> None:
        """`unused` has the file's tensors that belong to no quantized matrix, by their names in the model."""
        super().__init__(QuantizationConfigMixin(described["quant_method"]))
        self._unused = unused

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    def is_serializable(self, **_: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, **_: Any) -> tuple[dict[str, Tensor] | None, Any]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        quantized = {name: each for name, each in modules.items() if isinstance(each, QuantizedLinear)}
        _check_savable(model, quantized)
        for name, module in quantized.items():
            for role in module.tensor_names():
                del state[f"{name}.{role}"]
            parent, _dot, role = name.rpartition(".")
            names = [name]
            if isinstance(modules[parent], QuantizedExperts):
                roles = EXPERT_ROLES[2:] if role == "down_proj" else EXPERT_ROLES[:2]
                names = [
                    f"{parent}.{at}.{each}" for at in range(modules[parent].num_experts) for each in roles
                ]
            state |= _stored(module, names, model.dtype)
        return state | {name: each for name, each in self._unused.items() if _has_place(name, modules)}, {}


def attach_saver(model: Any, described: Mapping[str, Any], unused: Mapping[str, Tensor]) -> None:
    model.config.quantization_config = dict(described)
    model.hf_quantizer = Saver(described, unused)


def _has_place(name: str, modules: Mapping[str, Any]) -> bool:
    """Whether the model still has a tensor's module, or that module's parent."""
    return name.rsplit(".", 1)[0] in modules or name.rsplit(".", 2)[0] in modules


def _check_savable(model: Any, quantized: Mapping[str, QuantizedLinear]) -> None:
    if not quantized:
        return
    declared = [scheme.layout for scheme in read_schemes(getattr(model.config, "quantization_config", None))]
    for name, module in quantized.items():
        layouts = {origin.layout for origin in module.origins}
        scales = Header((), getattr(module.format, "scale_dtype", ""))
        if name.endswith(".base_layer"):
            raise UnsupportedError(f"{name} is quantized and has an adapter; save the adapter by itself")
        if not layouts or not layouts <= {layout.with_scales(scales) for layout in declared}:
            raise UnsupportedError(f"{name} is not stored as the model's quantization_config describes")
        try:
            module.matrix(model.dtype).check(module.out_features, module.in_features, module.tensor_names())
        except InputError as error:
            raise InputError(f"{name}.{error}") from None


def _stored(module: QuantizedLinear, names: list[str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The tensors of the matrices that lie one below another in a module. They gather on the CPU."""
    matrix, height = module.matrix(dtype), module.out_features // len(names)
    if len(module.origins) != len(names):
        raise UnsupportedError(f"{names[0]} belongs to other experts than were loaded")
    for index, (name, origin) in enumerate(zip(names, module.origins, strict=True)):
        tensors = origin.layout.from_rows(_as_read(matrix.rows(index * height, (index + 1) * height), origin))
        for role, tensor in zip(origin.layout.roles, tensors, strict=True):
            yield f"{name}.{role}", tensor.reshape(origin.sizes[role]).to("cpu", copy=len(names) > 1)
        yield from ((f"{name}.{role}", tensor) for role, tensor in origin.unused.items())
        if origin.has_index:
            yield f"{name}.{origin.has_index}", group_index(origin.layout.format, module.in_features)


def _as_read(matrix: QuantizedMatrix, origin: Origin) -> list[Tensor]:
    """Undoes what `reading` does to a matrix: dropping its zero points, or repeating its scales."""
    own, tensors = origin.layout.format, [*matrix.tensors]
    if isinstance(own, Int4) and matrix.format == replace(own, zeros=False) != own:
        tensors.append(tensors[0].new_full(own.stored(*matrix.shape)[2].size, EIGHTS))
    if matrix.format.rows_of()[1] == 1 and (step := own.rows_of()[1]) not in (1, None):
        repeated, tensors[1] = tensors[1], tensors[1][::step].contiguous()
        if not torch.equal(tensors[1].repeat_interleave(step, dim=0)[: len(repeated)], repeated):
            raise UnsupportedError("an expert's scales have come to differ within a block")
    return tensors
