"""Builds a transformers model from a quantized checkpoint.

transformers builds the model and loads its plain tensors. For each quantized matrix it is given a stand-in
that takes no memory, whose module is then replaced. Its own quantizers are passed over, since they need other
libraries, or expand the weights.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ..models.quantized.guards import attach_guards
from ..models.quantized.modules import QuantizedExperts, QuantizedLinear
from .outcome import REPORTING, check_outcome, naming_odd_experts
from .reading import read_linear, read_stack
from .saving import attach_saver
from .schemes import read_schemes
from .shards import Shards
from .survey import Survey, survey

_ACTIVATIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Blueprint:
    """A checkpoint that has been checked as far as its config and its headers allow."""

    def __init__(
        self,
        config: Any,
        described: Mapping[str, Any],
        shards: Shards,
        dtype: torch.dtype | None,
        *,
        trust_remote_code: bool = False,
    ) -> None:
        """`described` is the `quantization_config`."""
        schemes, config = read_schemes(described), copy.deepcopy(config)
        for each in (config, config.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
            vars(each).pop("compression_config", None)
        stated = config.dtype or config.get_text_config(decoder=True).dtype
        with torch.device("meta"):
            self._outline = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, trust_remote_code=trust_remote_code
            )
        self._described, self._shards = described, shards
        self._found = survey(self._outline, shards.headers, schemes)
        self._dtype = dtype or (stated if stated in _ACTIVATIONS.values() else self._stored_dtype())

    @property
    def nbytes(self) -> int:
        """The memory that the model will take."""
        found, headers = self._found, self._shards.headers
        stacks = (part for pair in found.experts.values() for stack in pair for part in stack)
        parts = (*found.linears.values(), *stacks)
        plain = sum(math.prod(headers[name].size) for name in found.plain) * self._dtype.itemsize
        return plain + sum(part.layout.format.matrix_bytes(part.outputs, part.inputs) for part in parts)

    def build(self, device: torch.device, generation_config: Any) -> Any:
        found, shards, dtype = self._found, self._shards, self._dtype
        model = self._with_plain_tensors(generation_config)
        for name, part in found.linears.items():
            matrix, origins = read_linear(shards, part, device, dtype)
            model.set_submodule(name, QuantizedLinear(matrix, model.get_submodule(name).bias, origins))
        for name, stacks in found.experts.items():
            gate_up, down = (read_stack(shards, parts, device, dtype) for parts in stacks)
            activation = model.get_submodule(name).act_fn
            model.set_submodule(name, QuantizedExperts(gate_up, down, len(stacks[1]), activation))
        unused = {name.replace(found.prefix, "model.", 1): shards.read(name) for name in found.unused}
        attach_saver(model, self._described, unused)
        attach_guards(model)
        return model.to(device).eval()

    def _stored_dtype(self) -> torch.dtype:
        """That of the largest plain tensor, for a config that names none."""
        headers = (self._shards.headers[name] for name in self._found.plain)
        largest = max(headers, key=lambda header: math.prod(header.size), default=None)
        return _ACTIVATIONS.get(largest.dtype if largest else "", torch.bfloat16)

    def _with_plain_tensors(self, generation_config: Any) -> Any:
        outline, found = self._outline, self._found
        if any(outline.get_submodule(name) is outline.get_output_embeddings() for name in found.linears):
            outline.config.tie_word_embeddings = False  # the file has a head of its own
        with naming_odd_experts({name: self._shards.headers[name] for name in found.plain}):
            model, info = type(outline).from_pretrained(
                None,
                config=outline.config,
                state_dict={name: self._shards.unread(name) for name in found.plain} | self._stand_ins(found),
                dtype=self._dtype,
                generation_config=generation_config,
                **REPORTING,
            )
        check_outcome(info, "the checkpoint")
        return model

    def _stand_ins(self, found: Survey) -> dict[str, Tensor]:
        names = [f"{name}.weight" for name in found.linears]
        names += [f"{name}.{role}" for name in found.experts for role in ("gate_up_proj", "down_proj")]
        one = torch.zeros((), dtype=self._dtype, device="cpu")
        return {found.in_file(name): one.expand(self._outline.get_parameter(name).shape) for name in names}
