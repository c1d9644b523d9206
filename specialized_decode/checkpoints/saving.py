"""Lets transformers' `save_pretrained` write a loaded model in the layout of its checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import InputError, UnsupportedError
from ..formats import Int4
from ..matrices import QuantizedMatrix
from ..models.quantized.modules import Held, QuantizedExperts, QuantizedModule
from ..models.quantized.pickling import Tensors
from .layouts import EIGHTS, Origin
from .overwriting import check_target, saving_call
from .reading import group_index, uneven_zero
from .schemes import Scheme, read_schemes
from .shards import Header
from .survey import EXPERT_ROLES


class Saver(HfQuantizer):  # type: ignore[misc]
    """A model's `hf_quantizer`, which `save_pretrained` asks for the tensors to write."""

    def __init__(self, described: Mapping[str, Any], unused: Mapping[str, Tensor]) -> None:
        """`unused` has the file's tensors that belong to no quantized matrix, by their names in the model."""
        super().__init__(QuantizationConfigMixin(described["quant_method"]))
        self._unused = Tensors(unused)

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    def is_serializable(self, **_: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, **_: Any) -> tuple[dict[str, Tensor] | None, Any]:
        call = saving_call()
        given = call.get("state_dict")
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return given, {}
        state = dict(model.state_dict() if given is None else given)
        modules = dict(model.named_modules(remove_duplicate=False))
        quantized = {name: each for name, each in modules.items() if isinstance(each, QuantizedModule)}
        schemes = read_schemes(getattr(model.config, "quantization_config", None)) if quantized else ()
        for name, module in quantized.items():
            for held, names in zip(module.held(), _names_in_file(name, module), strict=True):
                state |= _stored(_take(state, name, held, schemes), held.origins, names)
        state |= {name: each for name, each in self._unused.items() if _has_place(name, modules)}
        if call:
            check_target(call, state)
        return state, {}


def attach_saver(model: Any, described: Mapping[str, Any], unused: Mapping[str, Tensor]) -> None:
    model.config.quantization_config = dict(described)
    model.hf_quantizer = Saver(described, unused)


def _has_place(name: str, modules: Mapping[str, Any]) -> bool:
    """Whether the model still has a tensor's module, or that module's parent."""
    return name.rsplit(".", 1)[0] in modules or name.rsplit(".", 2)[0] in modules


def _names_in_file(name: str, module: QuantizedModule) -> list[list[str]]:
    """For each of a module's matrices, those of a file that lie one below another in it."""
    if not isinstance(module, QuantizedExperts):
        return [[name]]
    stacks = EXPERT_ROLES[:2], EXPERT_ROLES[2:]
    return [[f"{name}.{at}.{role}" for at in range(module.num_experts) for role in each] for each in stacks]


def _take(state: dict[str, Tensor], name: str, held: Held, schemes: Sequence[Scheme]) -> QuantizedMatrix:
    """Takes a matrix out of the state, unless it would not load again."""
    if name.endswith(".base_layer"):
        raise UnsupportedError(f"{name} is quantized and has an adapter; save the adapter by itself")
    layouts = {origin.layout for origin in held.origins}
    scales = Header((), getattr(held.format, "scale_dtype", ""))
    if not layouts or not layouts <= {each.layout.with_scales(scales) for each in schemes}:
        raise UnsupportedError(f"{name} is not stored as the model's quantization_config describes")
    names = [f"{name}.{role}" for role in held.names]
    if missing := [each for each in names if each not in state]:
        raise InputError(f"the state_dict lacks {missing[0]}")
    for role in ("weight", "gate_up_proj", "down_proj"):
        if f"{name}.{role}" in state:
            raise InputError(f"the state_dict has {name}.{role}, but that module is quantized")
    matrix = QuantizedMatrix(held.format, tuple(state.pop(each) for each in names), torch.float32)
    matrix.check(*held.shape, names)
    is_symmetric = all(scheme.symmetric for scheme in schemes)
    if is_symmetric and matrix.tensors[2:] and uneven_zero(matrix.tensors[2], len(matrix)) is not None:
        raise UnsupportedError(f"{name} has zero points, but the quantization_config's sym is true")
    return matrix


def _stored(
    matrix: QuantizedMatrix, origins: Sequence[Origin], names: list[str]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of the matrices that lie one below another in one. They gather on the CPU."""
    if len(origins) != len(names):
        raise UnsupportedError(f"{names[0]} belongs to other experts than were loaded")
    height = len(matrix) // len(names)
    for index, (name, origin) in enumerate(zip(names, origins, strict=True)):
        tensors = origin.layout.from_rows(_as_read(matrix.rows(index * height, (index + 1) * height), origin))
        for role, tensor in zip(origin.layout.roles, tensors, strict=True):
            yield f"{name}.{role}", tensor.reshape(origin.sizes[role]).to("cpu", copy=len(names) > 1)
        yield from ((f"{name}.{role}", tensor) for role, tensor in origin.unused.items())
        if origin.has_index:
            yield f"{name}.{origin.has_index}", group_index(origin.layout.format, matrix.shape[1])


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
