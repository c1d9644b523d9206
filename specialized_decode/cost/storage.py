"""The bytes that a model's weights take as they are stored: in its dtype, or quantized."""

from collections.abc import Mapping

from ..errors import InputError
from . import modules
from .blocks import Block, Weight
from .encodings import Encoding
from .exclusions import Exclusions
from .families import Model
from .fields import Fields, dtype_bytes
from .matching import Matcher
from .methods import read_scheme
from .methods.assumed import assumed
from .methods.scheme import Scheme


class Storage:
    """Weights are as the `quantization_config` says, or without one in `format`, if that is given."""

    def __init__(self, fields: Mapping[str, object], model: Model, format: str | None = None) -> None:
        config = Fields(fields)
        self.element_bytes = dtype_bytes(config.get("dtype", "bfloat16"), "the config's dtype")
        self._is_bf16 = str(config.get("dtype", "bfloat16")).removeprefix("torch.") in ("bfloat16", "bf16")
        self._matcher = Matcher()
        self._scheme: Scheme | None = None if format is None else assumed(format)
        quantization = Fields(config.get("quantization_config") or {}, "the quantization_config")
        if config.get("quantization_config"):
            if format is not None:
                raise InputError(
                    f"the config already declares a quantization ({quantization.get('quant_method')!s:.40}), "
                    f"so it cannot be counted as {format}: leave out the format, or name an unquantized model"
                )
            self._scheme = read_scheme(quantization, self._matcher)
        self._excluded = Exclusions(quantization, self._matcher)

        # Every module is looked up now, since the matcher's time is running.
        self._is_any_chosen = False
        placed = [(block, layer) for layer, blocks in enumerate(model.layers) for block in blocks]
        self._sizes = {
            (block.component, block.module, layer): self._measure(block, layer)
            for block, layer in [*placed, *((block, None) for block in model.outer_blocks)]
        }
        if self._scheme and self._scheme.chosen_by and not self._is_any_chosen:
            raise InputError(
                f"the quantization_config's {self._scheme.chosen_by} quantize no module of this "
                f"{model.family}, whose names are like model.layers.0.{placed[0][0].module}"
            )

    @property
    def quantized(self) -> bool:
        return self._scheme is not None

    def bytes(self, block: Block, layer: int | None) -> tuple[int, int]:
        """The bytes of the weights that every token takes, and of all experts. The head is in no layer."""
        common, experts = self._sizes[block.component, block.module, layer]
        return sum(common), experts

    def each_weight(self, block: Block, layer: int | None) -> list[tuple[Weight, int]]:
        """Those that every token takes, with their bytes."""
        return [*zip(block.weights, self._sizes[block.component, block.module, layer][0], strict=True)]

    def saved_by_packing(self, block: Block, layer: int | None) -> int:
        """The bytes that packing saves: a quarter of each projection that is stored as BF16."""
        sizes = [
            size
            for weight, size in self.each_weight(block, layer)
            if weight.columns and (weight.module or layer is None) and size == 2 * weight.size
        ]
        return sum(sizes) // 4 if self._is_bf16 else 0

    def _measure(self, block: Block, layer: int | None) -> tuple[list[int], int]:
        """The bytes of each weight that every token takes, and of all experts together."""

        def size(weight: Weight, expert: int | None = None) -> int:
            if weight.module is not None:
                module = (
                    modules.HEAD
                    if layer is None
                    else modules.in_layer(layer, block.module, weight.module, expert)
                )
                if encoding := self._encoding(module):
                    return encoding.matrix_bytes(weight.rows, weight.columns)
            return weight.size * self.element_bytes

        if self._matcher.tells_experts_apart:
            experts = sum(size(weight, expert) for expert in range(block.experts) for weight in block.expert)
        else:
            experts = block.experts * sum(size(weight, 0) for weight in block.expert)
        return [*map(size, block.weights)], experts

    def _encoding(self, module: modules.Module) -> Encoding | None:
        if self._scheme is None:
            return None
        self._matcher.seconds_left()  # which also bounds a walk over millions of experts
        if module in self._excluded:
            return None
        encoding = self._scheme.encoding(module)
        self._is_any_chosen |= encoding is not None
        return encoding
